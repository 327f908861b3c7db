"""Runs a command that may be a server, which ends only when it is told to."""

import contextlib
import os
import signal
import subprocess
import threading
from collections.abc import Mapping, Sequence

from einkern.errors import EinkernError

_STOPS = (signal.SIGINT, signal.SIGTERM)


def run_until_stopped(command: Sequence[str], environment: Mapping[str, str]) -> None:
    """Raises `subprocess.CalledProcessError` if it fails. Ctrl-C or SIGTERM, to either process, is no failure."""
    try:
        child = subprocess.Popen(command, env=environment)
    except OSError as problem:
        raise EinkernError(f"cannot run {command[0]}: {problem.strerror}") from None
    heard: list[int] = []

    def pass_on(number: int, _: object) -> None:
        if heard or number != signal.SIGINT or not _has_terminal():  # a terminal sends Ctrl-C to the child too
            child.send_signal(number)
        heard.append(number)

    with contextlib.ExitStack() as undo:
        undo.callback(child.kill)
        for number in _STOPS if threading.current_thread() is threading.main_thread() else ():
            undo.callback(signal.signal, number, signal.signal(number, pass_on) or signal.SIG_DFL)
        status = child.wait()
    if status and not heard and not any(status in (-number, 128 + number) for number in _STOPS):
        raise subprocess.CalledProcessError(status, command)


def _has_terminal() -> bool:
    with contextlib.suppress(OSError), open(os.ctermid(), "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
