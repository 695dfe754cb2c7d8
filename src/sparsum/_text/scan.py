"""Checks that every line of a text is a row of plainly written numbers, many times faster than a regex.

The method is parallel bit streams. Each class of character becomes a mask with a bit for each byte, and
one cursor bit for each line steps through its row. A shift moves all cursors over one character, and the
carry of an addition moves them over a run. A cursor that meets the wrong character vanishes, so the text
is valid if a cursor arrives at every newline.
"""

import numpy as np
from numpy.typing import NDArray

Bits = NDArray[np.uint64]

# Bytes classified at a time, so that the passes over them run in the cache. A multiple of 64.
_STRIDE = 1 << 18
_SYMBOLS = b" \t\n+-.eE"
# More than the colours, normals and texture coordinates that may follow a vertex.
_MAX_EXTRA = 12


def _step(cursors: Bits) -> Bits:
    moved = cursors << np.uint64(1)
    moved[1:] |= cursors[:-1] >> np.uint64(63)
    return moved


def _skip_run(cursors: Bits, mask: Bits) -> Bits:
    # The carry crosses one word only. A run that fills a word loses its cursor, which errs towards "no".
    total = cursors + mask
    total[1:] += (total[:-1] < mask[:-1]).astype(np.uint64)
    total |= mask
    total ^= mask
    return total


def _skip_one(cursors: Bits, mask: Bits) -> Bits:
    moving = cursors & mask
    if not moving.any():
        return cursors
    moved = _step(moving)
    moving ^= cursors
    moved |= moving
    return moved


def _count(bits: Bits) -> int:
    return int(np.bitwise_count(bits).sum())


class Scan:
    """The masks of `data`, which must end in a newline."""

    def __init__(self, data: bytes) -> None:
        text = np.frombuffer(data, np.uint8)
        # A search for one byte is far quicker than its mask, and most files lack some of these.
        present = [symbol for symbol in _SYMBOLS if symbol in data]
        packed = np.zeros((1 + len(_SYMBOLS), -(-len(text) // 64) * 8), np.uint8)
        room = np.empty(min(len(text), _STRIDE), np.uint8)  # Fresh temporaries would cost more in page faults.
        for start in range(0, len(text), _STRIDE):
            part = text[start : start + _STRIDE]
            place, shifted = slice(start // 8, (start + len(part) + 7) // 8), room[: len(part)]
            members = np.less(np.subtract(part, ord("0"), out=shifted), 10, out=shifted.view(bool))
            packed[0, place] = np.packbits(members, bitorder="little")
            for symbol in present:
                np.equal(part, symbol, out=members)
                packed[1 + _SYMBOLS.index(symbol), place] = np.packbits(members, bitorder="little")
        self._digit, space, tab, self._newline, plus, self._minus, self._point, e, capital_e = packed.view("<u8")
        self._gap, self._e = space | tab, e | capital_e
        self._sign = plus | self._minus
        starts = _step(self._newline)
        starts[0] |= 1
        self._starts = _skip_run(starts, self._gap)
        self.n_lines = _count(self._newline)

    def count_rows(self) -> int | None:
        """Count the lines that are not empty, or return None unless each of them starts like a number."""
        n_rows = _count(self._starts & (self._digit | self._sign | self._point))
        return n_rows if n_rows + _count(self._starts & self._newline) == self.n_lines else None

    def matches(self, kinds: str, *, plus: bool, extra: bool = False) -> bool:
        """Whether each line is empty or holds an integer for each "i" and a real for each "r" in `kinds`.

        `plus` allows a plus sign before a number, and `extra` allows further reals after these.
        """
        sign = self._sign if plus else self._minus
        arrived = self._starts & self._newline
        cursors = self._starts
        for column, kind in enumerate(kinds + "r" * (_MAX_EXTRA if extra else 0), 1):
            cursors = _skip_one(cursors, sign)
            cursors = self._skip_digits(cursors) if kind == "i" else self._skip_real(cursors)
            cursors = _skip_run(cursors & (self._gap | self._newline), self._gap)
            if column >= len(kinds):
                arrived |= cursors & self._newline
                if np.array_equal(arrived, self._newline):
                    return True
        return False

    def _skip_digits(self, cursors: Bits) -> Bits:
        return _skip_run(cursors & self._digit, self._digit)

    def _skip_real(self, cursors: Bits) -> Bits:
        whole = _skip_one(self._skip_digits(cursors), self._point)
        bare_fraction = _step(cursors & self._point) & self._digit
        cursors = _skip_run(whole | bare_fraction, self._digit)
        exponent = self._skip_digits(_skip_one(_step(cursors & self._e), self._sign))
        ends: Bits = (cursors & ~self._e) | exponent
        return ends
