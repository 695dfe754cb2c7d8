"""Arrays that touch a page which cannot be read or written, so that a kernel which strays past an end crashes."""

import ctypes
import math
import mmap

import torch

from sparsum._kernels.cpu.runtime import memory
from sparsum._kernels.cpu.runtime.scratch import Scratch, Span

PAGE = mmap.PAGESIZE
_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_empty = torch.empty


def guarded_empty(shape, dtype, at_end):
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes == 0:
        return _empty(shape, dtype=dtype)
    inner = -(-nbytes // PAGE) * PAGE
    pages = mmap.mmap(-1, inner + 2 * PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    offset = PAGE + (inner - nbytes if at_end else 0)
    array = torch.frombuffer(pages, dtype=dtype, count=math.prod(shape), offset=offset)
    for guard in (0, PAGE + inner):
        assert _protect(array.data_ptr() - offset + guard, PAGE, 0) == 0
    array.view(torch.uint8).fill_(0xA5)  # Fresh pages hold zeros, which would hide a read before a write.
    return array.view(shape)


def guarded(argument, at_end):
    """A copy of a kernel's argument, with each array beside a guard."""
    if type(argument) in (tuple, list):
        return type(argument)(guarded(part, at_end) for part in argument)
    if not isinstance(argument, torch.Tensor):
        return argument
    if argument.is_conj() or not argument.is_contiguous():
        return argument
    return guarded_empty(argument.shape, argument.dtype, at_end).copy_(argument)


def guard_allocations(monkeypatch, at_end):
    """Put guards beside the kernels' results and scratch arrays too."""

    def empty(*shape, dtype, device):
        return guarded_empty(shape[0] if isinstance(shape[0], tuple) else shape, dtype, at_end)

    def scratch(self, dtype, size):
        owner = guarded_empty((size * dtype.itemsize,), torch.uint8, at_end)
        return Span((owner.data_ptr(), dtype, owner))

    monkeypatch.setattr(torch, "empty", empty)
    monkeypatch.setattr(memory, "empty_on_cpu", lambda shape, _, dtype: guarded_empty(shape, dtype, at_end))
    monkeypatch.setattr(Scratch, "empty", scratch)
