"""The environment variables that are either on or off."""

import os


def is_on(name: str, default: bool = False) -> bool:
    text = os.environ.get(name, "").strip().lower()
    return text not in ("0", "false", "no", "off") if text else default
