"""`python -m einkern` is the `einkern` command."""

from einkern.cli import main

if __name__ == "__main__":
    main(prog_name="einkern")
