"""Runs Python in a new process, for what depends on the environment or must outlive a process."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[1]
# The collector would spend a second on PyTorch's objects, as they are made and again at exit.
QUICKER = "import atexit, gc; gc.set_threshold(100_000); atexit.register(gc.freeze); "


def start(code, cwd=None, **variables):
    """`np` and `ek` are imported."""
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    command = [
        sys.executable,
        "-c",
        f"{QUICKER * ('torch' in code)}import numpy as np, einkern as ek\n" + textwrap.dedent(code),
    ]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, cwd=cwd, env=environment, stdout=pipe, stderr=pipe, text=True)


def finish(process):
    """What it printed. A failure or a hang fails the test."""
    try:
        output, errors = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output.strip()


def run(code, cwd=None, **variables):
    return finish(start(code, cwd, **variables))
