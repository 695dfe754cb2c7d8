"""The operations, one family a file. Importing a family registers it in the dispatch tables."""

from sparsum._ops import access, arithmetic, construct, convert, engine, export, matmul, operators, sums, transpose

__all__ = [
    "access",
    "arithmetic",
    "construct",
    "convert",
    "engine",
    "export",
    "matmul",
    "operators",
    "sums",
    "transpose",
]
