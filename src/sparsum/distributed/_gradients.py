"""Where a rank's own work meets plain tensors. A gradient that passes from one to the other must be summed, once."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from sparsum.distributed._comm import objects_of_all
from sparsum.distributed._exchange import Communicator
from sparsum.distributed._lineage import checksum

# The names of autograd's nodes for the collectives that make a plain tensor, and for those that sum its gradient.
_MAKE_PLAIN = ("TotalBackward", "ConcatenatedBackward")
_SUM_GRADIENT = ("SharedBackward", "EqualGradientBackward", "ReplicatedBackward")
# A leaf behind these alone is the block itself, in another wrapper or dtype.
_REWRAP = ("_TensorBackward", "_ValuesBackward", "CloneBackward0", "ToCopyBackward0")
_BLOCK = "sparsum block"
_GIVEN = "the block given with is_split="
_block_leaves = WeakIdKeyDictionary()


def _name(node: Any) -> str:
    """torch.func remakes a Function under a longer name."""
    return str(node.name()).replace("Generated", "")


def mark_block(block: Tensor) -> None:
    """Note that a tensor is this rank's own, so that its gradient is not to be summed."""
    if block.grad_fn is None:
        _block_leaves[block] = True
    else:
        block.grad_fn.metadata[_BLOCK] = True  # type: ignore[index]


def _sources(tensor: Tensor) -> Iterator[Any]:
    """The nodes at which a walk back from `tensor` ends: leaves and collectives. It enters no known block."""
    pending: list[Any] = [tensor.grad_fn]
    seen = set()
    while pending:
        node = pending.pop()
        if node is None or node in seen or _BLOCK in node.metadata:
            continue
        seen.add(node)
        if _name(node) in (*_MAKE_PLAIN, *_SUM_GRADIENT) or hasattr(node, "variable"):
            yield node
        else:
            pending += [parent for parent, _ in node.next_functions]


def _unwrapped(tensor: Tensor) -> Any:
    """The node that computed the values which `tensor` holds."""
    node = tensor.grad_fn
    while node is not None and _name(node) in _REWRAP:
        node = node.next_functions[0][0]
    return node


def _is_plain(source: Any) -> bool:
    """Whether a source expects its whole gradient on every rank."""
    return source.variable not in _block_leaves if hasattr(source, "variable") else _name(source) in _MAKE_PLAIN


def is_summed_already(whole: Tensor) -> bool:
    """Whether `whole` came from `replicated`. It raises if only a part of its gradient would be summed there."""
    sources = list(_sources(whole))
    if not any(_name(source) == "ReplicatedBackward" for source in sources):
        return False
    if any(map(_is_plain, sources)):
        raise RuntimeError(
            "this plain tensor was computed from sd.replicated(t) and from other tensors that require grad, so t's "
            "gradient would be summed over the ranks twice: use sd.replicated(t) only beside a block"
        )
    return True


def check_writes(block: Tensor) -> None:
    """Raise if a plain tensor has entered the graph of an array's `block` since it was marked."""
    if block.grad_fn is not None and _BLOCK not in block.grad_fn.metadata:  # type: ignore[operator]
        if any(map(_is_plain, _sources(block))):
            raise _share_of("what was written to larray", "a plain tensor that requires grad")
        mark_block(block)


def check_block_gradient(comm: Communicator, block: Tensor) -> None:
    """Raise on every rank if a plain tensor would get only each rank's share of its gradient through `block`.

    A leaf counts as this rank's own if it is a block, or if every rank has one in its place and they differ.
    Parameters of one shape that differ are more likely a module that nobody seeded, and count as plain.
    """
    if comm.size == 1:
        return
    sources = list(_sources(block))
    leaves = [node.variable for node in sources if hasattr(node, "variable") and _is_plain(node)]
    is_leaf_itself = block.is_leaf or hasattr(_unwrapped(block), "variable")
    marks = [
        (tuple(leaf.shape), None if isinstance(leaf, torch.nn.Parameter) else checksum(leaf))
        for leaf in ([] if is_leaf_itself else leaves)
    ]
    found = objects_of_all(comm, (marks, any(_name(node) in _MAKE_PLAIN for node in sources)))
    if any(has_plain_result for _, has_plain_result in found):
        raise _share_of(_GIVEN, "a result that all ranks hold, such as a sum or gather()")
    holders = Counter(mark for marks, _ in found for mark in set(marks))
    is_uneven = len({len(marks) for marks, _ in found}) > 1
    for (shape, _), count in holders.items():
        if (count > 1 or is_uneven) and 0 not in shape:
            raise _share_of(_GIVEN, f"a plain tensor of shape {shape} that requires grad")
    for own in (block, *leaves):
        mark_block(own)


def _share_of(block: str, source: str) -> RuntimeError:
    return RuntimeError(
        f"{block} was computed from {source}, which would get only one rank's share of its gradient: use "
        "sd.replicated(t) in place of that tensor t. If each rank has a t of its own, use "
        "sd.array(t, is_split=0).larray"
    )
