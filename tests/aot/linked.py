"""Exported functions for tests in Python: linked as a shared library, and called as their declarations say."""

import ctypes
import re
import subprocess
from pathlib import Path

import numpy as np

_NUMBERS = {"int64_t": ctypes.c_int64, "double": ctypes.c_double, "bool": ctypes.c_bool, "int": ctypes.c_int}
C_WARNINGS = ["-Wall", "-Wextra", "-Werror"]
FORTRAN = ["gfortran", "-std=f2008", "-pedantic", *C_WARNINGS]


def run(*words, **options):
    """What it printed. A failure, a hang or anything on stderr fails the test."""
    done = subprocess.run(list(map(str, words)), capture_output=True, timeout=120, **options)
    assert done.returncode == 0 and not done.stderr, (words, done.returncode, done.stderr.decode())
    return done.stdout


class Linked:
    def __init__(self, stem, exported):
        run("cc", "-shared", "-Wl,-z,defs,-z,text,--fatal-warnings", "-o", f"{stem}.so", f"{stem}.o", "-pthread")
        self._library = ctypes.CDLL(str(Path(f"{stem}.so").absolute()))
        self._declarations = {function.symbol: function.declaration for function in exported}

    def status(self, symbol, *args):
        parameters = re.search(r"\((.*)\)", self._declarations[symbol])[1].split(", ")
        kinds = [ctypes.c_void_p if "*" in text else _NUMBERS[text.split()[0]] for text in parameters]
        given = [arg.ctypes.data if isinstance(arg, np.ndarray) else arg for arg in args]
        return self._library[symbol](*(kind(arg) for kind, arg in zip(kinds, [*given, None, 0], strict=True)))

    def message(self, symbol, status):
        function = self._library[f"{symbol}_error"]
        function.restype = ctypes.c_char_p
        return function(status).decode()

    def assert_same_bits(self, symbol, args, expected):
        expected = [np.asarray(result) for result in expected]
        found = [np.full(max(x.nbytes, 1), 0xA5, "uint8")[: x.nbytes] for x in expected]
        assert self.status(symbol, *args, *found) == 0
        for mine, theirs in zip(found, expected, strict=True):
            assert mine.tobytes() == theirs.tobytes(), (mine.view(theirs.dtype), theirs)
