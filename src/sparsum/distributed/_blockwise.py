"""Functions that each rank applies to its own block: casts, random draws, and work along an axis that is not split."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sparsum._ops.common import checks
from sparsum._tensor import SparseTensor
from sparsum.distributed._array import CASTS, Distributed, is_write
from sparsum.distributed._collectives import shared
from sparsum.distributed._devices import check_gpus
from sparsum.distributed._dispatch import Function, handles, unsupported
from sparsum.distributed._exchange import Communicator
from sparsum.distributed._products import rows_on
from sparsum.distributed._types import Compressed, DCOO_tensor, DNDarray, Sparse, TransposedDNDarray, from_blocks

# Each function of one dimension, the place of `dim` after the input, and its default.
ALONG_A_DIMENSION: dict[Any, tuple[int, int | None]] = {
    **dict.fromkeys(("softmax", "log_softmax", functional.softmax, functional.log_softmax), (0, None)),
    **dict.fromkeys((torch.sparse.softmax, torch.sparse.log_softmax, "cumsum", "cumprod"), (0, None)),
}


def _block_of(argument: Any) -> Any:
    return argument._block if isinstance(argument, Distributed) else argument


def _require_distributed(function: Function, input: Any) -> None:
    if not isinstance(input, Distributed):
        raise unsupported(function, "with a distributed array in this place")


@DCOO_tensor._taken_by
@TransposedDNDarray._taken_by
@handles(*CASTS, torch.zeros_like, torch.ones_like, torch.full_like, torch.empty_like)
def blockwise(function: Function, input: Distributed, *args: Any, **kwargs: Any) -> Distributed:
    _require_distributed(function, input)
    block = function(input._block, *map(_block_of, args), **kwargs)
    if block is input._block:
        return input
    if block.device == input.device:
        return input._with(block)
    if block.device.type != input.device.type:
        check_gpus(input._partition.comm, block.device)
    # On another device the pattern is a new one, and needs plans of its own.
    return type(input)(block, input._partition)


@DCOO_tensor._taken_by
@TransposedDNDarray._taken_by
@handles("detach")
def detach(function: Function, input: Distributed) -> Distributed:
    return input.detach() if isinstance(input, Sparse) else blockwise(function, input)


@DCOO_tensor._taken_by
@TransposedDNDarray._taken_by
@handles("is_floating_point", "is_complex", Tensor.element_size, Tensor.dim)
def ask_block(function: Function, input: Distributed) -> Any:
    return function(input._block)


@DCOO_tensor._taken_by
@TransposedDNDarray._taken_by
@handles("numel", Tensor.size)
def ask_shape(function: Function, input: Distributed, *args: Any, **kwargs: Any) -> Any:
    return function(torch.empty(()).expand(input.shape), *args, **kwargs)


@contextmanager
def own_stream(comm: Communicator, device: torch.device, given: torch.Generator | None) -> Iterator[None]:
    """Blocks draw different amounts, so the generator only gives a seed, and stays in step on all ranks."""
    if comm.size == 1:
        yield
        return
    seed = int(torch.randint(2**62, (), generator=given, device=given.device if given else "cpu"))
    generator = given or (
        torch.default_generator if device.type == "cpu" else torch.cuda.default_generators[device.index]
    )
    state = generator.get_state()
    generator.manual_seed(seed + comm.rank)
    try:
        yield
    finally:
        generator.set_state(state)


@DCOO_tensor._taken_by
@handles(functional.dropout, torch.dropout, torch.rand_like, torch.randn_like, Tensor.normal_, Tensor.uniform_)
def random(function: Function, input: Distributed, *args: Any, **kwargs: Any) -> Distributed:
    if kwargs.get("training") is False or kwargs.get("p") == 0:
        return blockwise(function, input, *args, **kwargs)
    with own_stream(input._partition.comm, input.device, kwargs.get("generator")):
        result = blockwise(function, input, *args, **kwargs)
    # Dropout hands back an empty block as it is, and the result must be a new array on all ranks or on none.
    return input._with(input._block) if result is input and not is_write(function.__name__, kwargs) else result


def _along(place: int, default: int | None, function: Function, input: Distributed, *args: Any, **kwargs: Any) -> Any:
    dim = args[place] if len(args) > place else kwargs.get("dim", default)
    if dim is None or input._axis in checks.checked_dims(dim, input.ndim):
        raise unsupported(function, "along the split axis")
    block = function(input._block, *args, **kwargs)
    if isinstance(input, Compressed) and not isinstance(block, SparseTensor):
        return from_blocks(block, input._partition, input._axis)
    return input._with(block)


for _target, _rule in ALONG_A_DIMENSION.items():
    handles(_target)(functools.partial(_along, *_rule))


@handles(functional.normalize)
def normalize(function: Function, input: Distributed, p: Any = 2.0, dim: Any = 1, eps: float = 1e-12) -> Any:
    if dim is None or input._axis in checks.checked_dims(dim, input.ndim):
        return input.div(input.norm(p, dim, keepdim=True).clamp_min(eps))
    return _along(1, 1, function, input, p, dim, eps)


@handles(functional.layer_norm)
def layer_norm(function: Function, input: Distributed, normalized_shape: Sequence[int], **options: Any) -> DNDarray:
    if not isinstance(input, DNDarray) or len(normalized_shape) >= input.ndim:
        raise unsupported(function, "on a sparse matrix, or along the split axis")
    comm = input._partition.comm
    options = {name: shared(comm, x) if isinstance(x, Tensor) else x for name, x in options.items()}
    return input._with(function(input._block, normalized_shape, **options))


@handles(torch.cat, torch.concat, torch.concatenate, torch.stack)
def join(function: Function, tensors: Sequence[Distributed | Tensor], dim: int = 0) -> DNDarray:
    lead = next(x for x in tensors if isinstance(x, Distributed))
    is_sparse = any(isinstance(x, Compressed | SparseTensor) for x in tensors)
    if is_sparse or checks.checked_dim(dim, lead.ndim + (function is torch.stack)) == 0:
        raise unsupported(function, "on sparse matrices, or along the split axis")
    if len(lengths := {len(x) for x in tensors}) > 1:
        raise RuntimeError(f"the arrays must have one number of rows, but have {sorted(lengths)}")
    return DNDarray(function([rows_on(lead._partition, x) for x in tensors], dim), lead._partition)


@handles("unsqueeze", "squeeze")
def change_rank(function: Function, input: Distributed, dim: int | None = None) -> DNDarray:
    added = function.__name__ == "unsqueeze"
    if not isinstance(input, DNDarray) or dim is None or checks.checked_dim(dim, input.ndim + added) == 0:
        raise unsupported(function, "on a sparse matrix, or along the split axis")
    return input._with(function(input._block, dim))


@TransposedDNDarray._taken_by
@handles("t")
def t(function: Function, input: Distributed) -> Any:
    return input.T
