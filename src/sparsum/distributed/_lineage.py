"""Checksums of how an array was made. They ride on the messages that travel anyway, where the ranks compare them.

A lineage belongs to an array and not to a rank, so a rank may do work that sends nothing without the others.
"""

import ctypes
import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from sparsum._kernels.arrays import CPU
from sparsum._ops.create.construct import asarray, is_foreign_sparse
from sparsum._pattern.pattern import outside_transforms
from sparsum._tensor import SparseTensor
from sparsum._torch import version_of

_MODULUS = 1 << 61
_PRINTED = (type(None), str, slice, int, float, complex, np.generic, torch.dtype)
# The `values` of an array for which a neighbour has shown others. Whatever is computed from it inherits them.
SPOILED = -1
# Reading a constant of this many bytes takes about as long as a product with it, so it is read once for each version.
# Weights are always read, since a write to their `.data` makes no new version.
_LARGE_CONSTANT = 1 << 20
# Nor does a write through NumPy, but this many elements show a buffer that was filled anew, in microseconds.
_SAMPLE = 256
_constants = WeakIdKeyDictionary()


class Lineage(NamedTuple):
    """`calls` stands for the functions and the split arrays, and `values` for the plain tensors and the numbers."""

    calls: int = 0
    values: int = 0

    def plus(self, other: "Lineage") -> "Lineage":
        if other == UNWRITTEN:
            return self
        is_spoiled = SPOILED in (self.values, other.values)
        values = SPOILED if is_spoiled else (self.values + other.values) % _MODULUS
        return Lineage((self.calls + other.calls) % _MODULUS, values)


UNWRITTEN = Lineage()


def derived(name: str, parents: Iterable[Lineage], plain: Iterable[Any] = ()) -> Lineage:
    """The lineage of a call's result. Python's hash of integers, unlike that of text, is the same in every process."""
    calls, values = [zlib.crc32(name.encode())], [checksum(argument, may_recall=True) for argument in plain]
    for parent in parents:
        calls.append(parent.calls)
        values.append(parent.values)
    return Lineage(hash(tuple(calls)) % _MODULUS, SPOILED if SPOILED in values else hash(tuple(values)) % _MODULUS)


def checksum(argument: Any, may_recall: bool = False) -> int:
    """A number for an argument's contents, and 0 for what may differ between ranks, such as a device."""
    if isinstance(argument, _PRINTED):
        return zlib.crc32(str(argument).encode())
    if isinstance(argument, Tensor):
        if argument.layout != torch.strided and not isinstance(argument, SparseTensor):
            argument = asarray(argument.detach())
        return outside_transforms(lambda: _of_tensor(argument, may_recall))
    if isinstance(argument, tuple | list):
        return hash(tuple(checksum(item, may_recall) for item in argument)) % _MODULUS
    if isinstance(argument, np.ndarray):
        return zlib.crc32(argument.tobytes())
    return checksum(asarray(argument)) if is_foreign_sparse(argument) else 0


def _of_tensor(tensor: Tensor, may_recall: bool) -> int:
    is_weight = tensor.requires_grad or isinstance(tensor, torch.nn.Parameter)
    read = _of_constant if may_recall and not is_weight else _of_bytes
    if not isinstance(tensor, SparseTensor):
        return read(torch.func.debug_unwrap(tensor))
    pattern, values = tensor._pattern, torch.func.debug_unwrap(tensor._stored)
    entries = pattern.cached("checksum", lambda: checksum([pattern.format, *(x.long() for x in pattern.arrays)]))
    return hash((entries, read(values), checksum(tensor.fill_value), *pattern.shape)) % _MODULUS


def _of_constant(array: Tensor) -> int:
    if array.nbytes < _LARGE_CONSTANT or array.is_inference():
        return _of_bytes(array)
    sample = array.take(torch.arange(0, array.numel(), array.numel() // _SAMPLE + 1, device=array.device))
    version = version_of(array), array.data_ptr(), _of_bytes(sample)
    known = _constants.get(array)
    if known is None or known[0] != version:
        known = _constants[array] = version, _of_bytes(array)
    return known[1]  # type: ignore[no-any-return]


def _of_bytes(array: Tensor) -> int:
    is_ready = array.is_cpu and array.is_contiguous() and not (array.is_conj() or array.is_neg())
    host = array if is_ready else array.detach().to(CPU).resolve_conj().resolve_neg().contiguous()
    memory = (ctypes.c_char * host.nbytes).from_address(host.data_ptr()) if host.nbytes else b""
    return hash((zlib.crc32(memory), *array.shape)) % _MODULUS
