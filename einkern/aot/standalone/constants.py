"""The captured arrays in an object file. LLVM only leaves room for them: as text they would take it many times over."""

import hashlib
from collections import Counter
from collections.abc import Iterable

import numpy as np

from einkern.ir.loops import ALIGNMENT
from einkern.jit.layout import NumpyArray
from einkern.jit.variant import Variant

_MARKER = b"einkern: the captured arrays follow this".ljust(ALIGNMENT, b".")
_WORTH_RELEASING = 256 << 10  # bytes


class Constants:
    """Equal arrays are stored once."""

    def __init__(self, variants: Iterable[Variant]) -> None:
        self.size = len(_MARKER)
        self._stored: dict[int, NumpyArray] = {}
        self._places: dict[Variant, dict[int, int]] = {}  # by slot
        seen: dict[bytes, int] = {}
        for variant in variants:
            places = self._places[variant] = {}
            for slot, array in enumerate(variant.frozen, len(variant.arguments)):
                content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
                digest = hashlib.sha256(content.data).digest()
                if digest not in seen:
                    seen[digest], self._stored[self.size] = self.size, content
                    self.size += max(-(-content.size // ALIGNMENT), 1) * ALIGNMENT
                places[slot] = seen[digest]
        self._readers = Counter(place for places in self._places.values() for place in places.values())

    @property
    def definition(self) -> str:
        marker, room = f"[{len(_MARKER)} x i8]", f"[{self.size - len(_MARKER)} x i8]"
        value = f'{{ {marker} c"{_MARKER.decode()}", {room} zeroinitializer }}'
        return f"@constants = internal constant {{ {marker}, {room} }} {value}, align {ALIGNMENT}"

    def addresses(self, variant: Variant) -> dict[int, str]:
        """As operands, by slot."""
        return {slot: f"ptr getelementptr (i8, ptr @constants, i64 {at})" for slot, at in self._places[variant].items()}

    def releasable(self, variant: Variant) -> dict[int, int]:
        """The sizes of the large arrays that no other slot reads, by slot. A page that is given back may be lost."""
        sizes = {slot: self._stored[at].size for slot, at in self._places[variant].items() if self._readers[at] == 1}
        return {slot: size for slot, size in sizes.items() if size >= _WORTH_RELEASING}

    def fill(self, code: bytes) -> bytearray:
        """The object file with the arrays in their places."""
        filled, start = bytearray(code), code.index(_MARKER)
        for place, content in self._stored.items():
            filled[start + place : start + place + content.size] = content.data
        return filled
