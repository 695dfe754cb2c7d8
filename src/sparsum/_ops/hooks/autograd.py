"""What autograd's engine asks of a SparseTensor: starting a backward pass, and copying and adding gradients."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from sparsum._kernels import PLAIN
from sparsum._ops.common.convert import clone, to
from sparsum._ops.create.construct import asarray
from sparsum._tensor import SparseTensor, implements, values_at, values_of, wrap
from sparsum._tensor.aliases import alias_of, linked
from sparsum._tensor.bridges import carries_transform, gradient_edge
from sparsum._tensor.dispatch import OPERATORS
from sparsum._tensor.mutation import overwrite
from sparsum._tensor.tensor import crossed_compiled_code
from sparsum._torch import (
    any_requires_grad,
    copy_operator,
    current_node,
    is_accumulating,
    on_the_wrapper,
    run_engine,
    shallow_copy_operator,
    transforms_active,
)

aten = torch.ops.aten


def _seed(output: Any, gradient: Tensor | None) -> tuple[Any, Tensor | None]:
    """Start from a sparse output's values, with the gradient that lies on them."""
    if isinstance(output, SparseTensor):
        if gradient is None and output.numel() != 1:
            raise RuntimeError("grad can be implicitly created only for scalar outputs")
        if gradient is not None and gradient.shape != output.shape:
            raise RuntimeError(f"Mismatch in shape: the gradient is {gradient.shape}, but the output is {output.shape}")
        with torch.enable_grad():
            values = values_of(output)
        return values, torch.ones_like(values) if gradient is None else values_at(gradient, output._pattern)
    return output, gradient.to_dense() if isinstance(gradient, SparseTensor) else gradient


def _seeds(outputs: Any, gradients: Any) -> tuple[list[Any], list[Tensor | None]]:
    outputs = [outputs] if isinstance(outputs, Tensor | GradientEdge) else outputs
    if gradients is None or isinstance(gradients, Tensor):
        gradients = [gradients] * (len(outputs) if gradients is None else 1)
    starts, seeds = zip(*itertools.starmap(_seed, zip(outputs, gradients, strict=True)), strict=True)
    return list(starts), list(seeds)


def _edge(tensor: Any) -> Any:
    if not isinstance(tensor, SparseTensor):
        return tensor
    if not any_requires_grad(tensor):
        raise RuntimeError("One of the differentiated Tensors does not require grad")
    return gradient_edge(tensor)


# The entry points keep sparse tensors out of torch's arguments. Falling through instead would run the whole pass,
# with its hooks and checkpoints, while __torch_function__ is switched off.
@implements(Tensor.backward)
def backward_from(tensor: SparseTensor, gradient: Tensor | None = None, **options: Any) -> None:
    backward([tensor], [gradient], **options)


@implements(torch.autograd.backward)
def backward(tensors: Sequence[Any], grad_tensors: Any = None, inputs: Any = None, **options: Any) -> None:
    inputs = [inputs] if isinstance(inputs, Tensor | GradientEdge) else inputs
    inputs = list(inputs.values()) if isinstance(inputs, dict) else inputs
    for tensor in inputs or ():
        if isinstance(tensor, Tensor) and tensor.requires_grad and not tensor.is_leaf:
            tensor.retain_grad()
    torch.autograd.backward(*_seeds(tensors, grad_tensors), inputs=inputs and [_edge(x) for x in inputs], **options)


def _gradients(starts: list[Any], seeds: list[Any], edges: tuple[Any, ...], **options: Any) -> Sequence[Tensor | None]:
    """Going through torch's checks a second time costs as much as a small product, so plain seeds are spared it."""
    is_plain = not options["is_grads_batched"]
    for start, seed in zip(starts, seeds, strict=True):
        is_plain = is_plain and type(start) is type(seed) is Tensor
        is_plain = is_plain and start.shape == seed.shape and start.dtype is seed.dtype
    if not (is_plain and run_engine and set(map(type, edges)) <= {GradientEdge, *PLAIN}):
        return torch.autograd.grad(starts, edges, seeds, **options)
    retain, create = options["retain_graph"], options["create_graph"]
    arguments = tuple(starts), tuple(seeds), create if retain is None else retain, create, edges
    return run_engine(*arguments, options["allow_unused"], accumulate_grad=False)  # type: ignore[no-any-return]


@implements(torch.autograd.grad)
def grad(
    outputs: Sequence[Any],
    inputs: Sequence[Any],
    grad_outputs: Any = None,
    materialize_grads: bool = False,
    **options: Any,
) -> tuple[Tensor | None, ...]:
    starts, seeds = _seeds(outputs, grad_outputs)
    found = _gradients(starts, seeds, tuple(map(_edge, inputs)), **options)

    def finished(input: Any, gradient: Tensor | None) -> Tensor | None:
        if gradient is None:
            return _zeros_like(input) if materialize_grads else None
        if isinstance(input, SparseTensor) and not isinstance(gradient, SparseTensor):
            return on_pattern_of(input, gradient)
        return gradient

    return tuple(map(finished, inputs, found))


def on_pattern_of(tensor: SparseTensor, gradient: Tensor) -> SparseTensor:
    """Only stored entries have gradients, so any other, from a hook or a custom Function, is cut down to them."""
    pattern = tensor._pattern
    with torch.inference_mode(gradient.is_inference()), torch.set_grad_enabled(gradient.requires_grad):
        return wrap(pattern, values_at(gradient, pattern), getattr(gradient, "fill_value", None))


def view_of_itself(tensor: SparseTensor) -> SparseTensor:
    """`A.view_as(A)`, by which torch finds a leaf's gradient accumulator and lets a Function return its input."""
    if transforms_active() or carries_transform(tensor._stored):
        return tensor
    # The node must be one of torch's own, which alone outlive their outputs in torch 2.11, and must record no view.
    with on_the_wrapper():
        alias: SparseTensor = aten.alias_copy.default(tensor)
    return linked(alias, tensor)


def _zeros_like(tensor: Tensor, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    if not isinstance(tensor, SparseTensor):
        return torch.zeros_like(tensor)
    return wrap(tensor._pattern, torch.zeros_like(tensor._stored, dtype=dtype))


def _new_empty(tensor: SparseTensor, size: Sequence[int], stride: Any, **options: Any) -> Tensor:
    if tuple(size) != tensor._pattern.shape:
        raise NotImplementedError(f"a sparse gradient cannot take the shape {tuple(size)}: call to_dense() on it")
    return _zeros_like(tensor, options.get("dtype"))


def _view(tensor: SparseTensor, size: Sequence[int]) -> SparseTensor:
    if tuple(size) != tensor._pattern.shape:
        raise NotImplementedError(
            f"torch's internals cannot view a SparseTensor in the shape {tuple(size)}: call to_dense() on it. "
            "DistributedDataParallel takes no sparse parameter or buffer: use ss.nn.SparseLinear"
        )
    return alias_of(tensor)


def _detach(tensor: SparseTensor) -> SparseTensor:
    """This is how the engine adopts a gradient as `.grad`. Inductor gives equal gradients one array, so copy those."""
    return clone(tensor) if is_accumulating() and crossed_compiled_code(tensor) else alias_of(tensor)


def _bare(tensor: Tensor) -> Tensor:
    """The engine has recorded the operation already, so the handlers must see no history."""
    return alias_of(tensor) if isinstance(tensor, SparseTensor) else tensor


def _add(a: Tensor, b: Tensor, alpha: complex = 1) -> Tensor:
    """With a dense term the sum is dense: it may be a dense tensor's gradient, of which every element counts."""
    return torch.add(_bare(a), _bare(b), alpha=alpha)


def _accumulate(target: Tensor, term: Tensor, alpha: complex = 1) -> Tensor:
    total = _add(target, term, alpha)
    if isinstance(target, SparseTensor) and not isinstance(total, SparseTensor):
        # A hook can leave a dense leaf with a sparse gradient, which must then grow to hold all of a dense one.
        leaf: Any = getattr(current_node(), "variable", None)
        if isinstance(leaf, SparseTensor):
            total = on_pattern_of(leaf, total)
        else:
            total = total.sparse_mask(asarray(torch.ones_like(total, dtype=torch.bool)))
    return _copy(target, total)


def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    if not isinstance(target, SparseTensor):
        return target.copy_(source.to_dense())
    if not isinstance(source, SparseTensor):
        source = wrap(target._pattern, values_at(source, target._pattern))
    overwrite(alias_of(target), alias_of(source))
    return target


def _from_metadata(operator: Any, *args: Any) -> Any:
    with on_the_wrapper():
        return operator.decompose(*args)


_HANDLERS: dict[Any, Callable[..., Any]] = {
    aten.detach.default: _detach,
    aten.alias.default: alias_of,
    aten.alias_copy.default: alias_of,
    aten.view.default: _view,
    aten.clone.default: clone,
    copy_operator: lambda x, dtype=None, device=None, **_: to(x, device=device, dtype=dtype, copy=True),
    aten.zeros_like.default: _zeros_like,
    aten.empty_like.default: _zeros_like,
    aten.new_empty_strided.default: _new_empty,
    aten.copy_.default: _copy,
    aten.add.Tensor: _add,
    aten.add_.Tensor: _accumulate,
    aten.isnan.default: lambda x: x._stored.isnan(),
    aten.is_same_size.default: lambda a, b: a.shape == b.shape,
}
for _operator, _handler in _HANDLERS.items():
    OPERATORS[_operator] = _handler
# Inference mode skips the layer that would have answered these from metadata.
for _operator in (
    shallow_copy_operator,
    aten.result_type.Tensor,
    aten.result_type.Scalar,
    aten.result_type.Scalar_Tensor,
):
    OPERATORS[_operator] = functools.partial(_from_metadata, _operator)
