"""Names that C, C++ and Fortran all take. Fortran ignores case, and allows 63 characters from a letter on."""

import ctypes
import re
import sys
from collections.abc import Iterable

_LONGEST = 63
_LIBM = "libm.dylib" if sys.platform == "darwin" else "libm.so.6"
LONGEST_STEM = 40  # of a name that gets suffixes

_KEYWORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t char32_t class co_await
    co_return co_yield compl concept const const_cast consteval constexpr constinit continue decltype default delete do
    double dynamic_cast else enum explicit export extern false float for friend goto if inline int long mutable
    namespace new noexcept not not_eq nullptr operator or or_eq private protected public register reinterpret_cast
    requires restrict return short signed sizeof static static_assert static_cast struct switch template this
    thread_local throw true try typedef typeid typename typeof typeof_unqual union unsigned using virtual void volatile
    wchar_t while xor xor_eq
"""
_MACROS = "EOF I INFINITY NAN NULL complex errno imaginary linux offsetof stderr stdin stdout unix"
_PATTERNS = r"main std (u?int\w*|size|ptrdiff)_t (U?INT\w*|SIZE|PTRDIFF)_(MIN|MAX) EINKERN_[A-Z_]*[A-Z]"
_TAKEN_IN_C = re.compile("|".join(f"{_KEYWORDS} {_MACROS} {_PATTERNS}".split()))
_TAKEN_IN_FORTRAN = re.compile(
    r"workspace|threads|iso_c_binding|c_(bool|double|float|int|int\d+_t|ptr|size_t)", re.IGNORECASE
)


def require_identifier(name: str, what: str, remedy: str, longest: int = _LONGEST) -> None:
    """Raises `ValueError`."""
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
        problem = "is no identifier: it must be an ASCII letter, then letters, digits and underscores"
    elif len(name) > longest:
        problem = f"has more than the {longest} characters that Fortran has room for"
    else:
        return
    raise ValueError(f"{what} {name!r} {problem}; {remedy}")


def require_function_name(name: str, remedy: str) -> None:
    require_identifier(name, "the symbol", remedy)
    if _is_taken(name):
        raise ValueError(f"the symbol {name!r} means something else in C, C++, Fortran or the header; {remedy}")
    # A linker would silently send every call of `tanh` in the program to the op. libm brings libc with it.
    if name.startswith("pthread_") or hasattr(ctypes.CDLL(_LIBM), name):
        raise ValueError(f"the symbol {name!r} would replace that of the C library; {remedy}")


class Scope:
    """Gives out names that are like the wanted ones, and distinct."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = {name.lower() for name in taken}

    def name(self, wanted: str) -> str:
        stem = re.sub(r"[^A-Za-z0-9]+", "_", wanted)[:LONGEST_STEM].strip("_")
        stem = stem if stem[:1].isalpha() else f"arg{stem}"
        name, count = stem, 1
        while name.lower() in self._taken or _is_taken(name):
            count += 1
            name = f"{stem}_{count}"
        self._taken.add(name.lower())
        return name


def _is_taken(name: str) -> bool:
    return bool(_TAKEN_IN_C.fullmatch(name) or _TAKEN_IN_FORTRAN.fullmatch(name))
