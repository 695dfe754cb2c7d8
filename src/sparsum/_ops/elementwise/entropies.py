"""Cross-entropies and the Kullback-Leibler divergence. Every position counts, stored or not.

Beside a dense operand of the full shape, a dense target costs no more than that operand, and torch's own loss serves.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sparsum._autograd.groups import Groups
from sparsum._autograd.moves import gather
from sparsum._autograd.primitive import needs_gradient
from sparsum._kernels.portable.segments import accumulator
from sparsum._ops.common import checks
from sparsum._ops.common.convert import densified, to, to_dense
from sparsum._ops.common.precision import widened
from sparsum._ops.elementwise.apply import Function, adopted, broadcast_shape, everywhere, is_dense, on_entries
from sparsum._ops.reduce.apply import total
from sparsum._ops.reduce.extremes import best_of
from sparsum._pattern import Pattern
from sparsum._pattern.combine import union
from sparsum._tensor import SparseTensor, implements, values_of, wrap
from sparsum._tensor.fill import evaluate


def _reduction(reduction: str = "mean", size_average: Any = None, reduce: Any = None, **_: Any) -> str:
    """The reduction that torch's two older arguments stand for, if either is given."""
    if size_average is None and reduce is None:
        return reduction
    return "none" if reduce not in (None, True) else "mean" if size_average in (None, True) else "sum"


def _probe(x: Tensor) -> Tensor:
    return x.new_ones([min(size, 1) for size in x.shape])


def _sum_everywhere(function: Function, operands: Sequence[Tensor]) -> Tensor:
    """The sum over all positions. The unstored ones are counted for each element of the dense operands."""
    sparse = [x for x in operands if isinstance(x, SparseTensor)]
    pattern, terms = on_entries(function, operands, sparse, intersect=False)
    if pattern.nnz == pattern.numel:
        return terms.sum()
    dense = [x for x in operands if is_dense(x)]
    sizes = broadcast_shape(dense) if dense else ()
    if math.prod(sizes) > max((x.numel() for x in dense), default=1):
        raise NotImplementedError(
            f"beside a sparse input and target, the dense weights would be expanded to the shape {sizes}: "
            "let one's shape contain the other's, or call to_dense()"
        )
    lead = len(pattern.shape) - len(sizes)
    groups = Groups(pattern, tuple(lead + dim for dim, size in enumerate(sizes) if size != 1), compact=False)
    rest = function(*(x.new_full(sizes, x.fill_value) if isinstance(x, SparseTensor) else x for x in operands))
    return terms.sum() + (torch.where(groups.unstored > 0, rest.flatten(), 0) * groups.unstored).sum()


def _pointwise(function: Function, input: Tensor, target: Tensor, **options: Any) -> Tensor:
    names = [name for name, x in options.items() if isinstance(x, Tensor)]
    operands = adopted([input, target, *map(options.pop, names)])

    def call(options: dict[str, Any], input: Tensor, target: Tensor, *weights: Tensor) -> Tensor:
        return function(input, target, **options | dict(zip(names, weights, strict=True)))

    if function is not functional.kl_div and input.shape != target.shape:
        raise ValueError(f"Target size ({target.shape}) must be the same as input size ({input.shape})")
    shape = broadcast_shape(operands)
    if function is not functional.kl_div and shape != input.shape:
        raise RuntimeError(f"the weights must broadcast to the input's shape {tuple(input.shape)}, but make it {shape}")
    count = math.prod(shape)
    if any(is_dense(x) and x.numel() >= count for x in operands):
        return call(options, *map(densified, operands))
    dtype, reduction = call(options, *map(_probe, operands)).dtype, _reduction(**options)
    unreduced = functools.partial(call, options | {"size_average": None, "reduce": None, "reduction": "none"})

    def each(input: Tensor, target: Tensor, *weights: Tensor) -> Tensor:
        return unreduced(*torch.broadcast_tensors(input, target, *weights))

    if reduction == "none":
        return everywhere(each, *operands)
    divisor = {"sum": 1, "mean": count, "batchmean": len(input) if input.dim() else 1}[reduction]
    return (_sum_everywhere(each, list(map(widened, operands))) / divisor).to(dtype)


for _function in (functional.binary_cross_entropy, functional.binary_cross_entropy_with_logits, functional.kl_div):
    implements(_function)(functools.partial(_pointwise, _function))


def _sample_losses(groups: Groups, logits: Tensor, shares: Tensor, fills: Sequence[Any], weight: Any) -> Tensor:
    """Each group's cross-entropy, from the logits and the target's shares at its entries, and their two fills."""
    peak = best_of(groups, logits, fills[0], largest=True)
    stored, unstored = logits - groups.spread(peak), torch.where(groups.unstored > 0, fills[0] - peak, 0)
    log_sums = total(groups, stored.exp(), unstored.exp()).log()
    terms, unstored_weight = (groups.spread(log_sums) - stored) * shares, groups.unstored
    if weight is not None:
        weights = gather(weight, groups.positions())
        terms, unstored_weight = terms * weights, weight.sum() - groups.sum(weights)
    unstored_share = torch.where(groups.unstored > 0, unstored_weight.to(logits.dtype) * fills[1], 0)
    return groups.sum(terms) + (log_sums - unstored) * unstored_share


@implements(functional.cross_entropy)
def cross_entropy(input: Tensor, target: Tensor, weight: Tensor | None = None, **options: Any) -> Tensor:
    (input, target), weight = adopted([input, target]), densified(weight)
    if input.shape != target.shape and target.is_floating_point():
        raise RuntimeError(
            f"cross_entropy needs class indices, or probabilities of the input's shape {tuple(input.shape)}, "
            f"but the target is {target.dtype} of shape {tuple(target.shape)}"
        )
    if not isinstance(input, SparseTensor) or input.numel() == 0 or (is_dense(target) and target.shape == input.shape):
        return functional.cross_entropy(densified(input), densified(target), weight, **options)
    if not isinstance(target, SparseTensor) or target.shape != input.shape:
        raise NotImplementedError(
            "torch.nn.functional.cross_entropy takes sparse logits with probabilities, not with class indices: "
            "pass a sparse one-hot target, or call to_dense()"
        )
    checks.check_same_device(input, target, *[] if weight is None else [weight])
    shape, dim = input._pattern.shape, int(input.dim() > 1)
    if weight is not None and weight.shape != shape[dim : dim + 1]:
        raise RuntimeError(f"cross_entropy needs a weight for each class, but got the shape {tuple(weight.shape)}")
    probe = functional.cross_entropy(_probe(input), _probe(target), None if weight is None else weight[:1], **options)
    wide, smoothing, reduction = accumulator(probe), options["label_smoothing"], _reduction(**options)
    pair = to(input, wide), to(target, wide) * (1 - smoothing) + smoothing / shape[dim]
    fills, weight = [x.fill_value for x in pair], None if weight is None else weight.to(wide)

    pattern, sources = union([x._pattern for x in pair], shape, input.format)
    logits, shares = (
        gather(values_of(x), source, distinct=True, fill=x.fill_value) for x, source in zip(pair, sources, strict=True)
    )
    groups = Groups(pattern, tuple(d for d in range(len(shape)) if d != dim), compact=True)
    losses = _sample_losses(groups, logits, shares, fills, weight)
    nothing = Pattern("coo", (shape[dim],), logits.new_empty((1, 0), dtype=torch.int64))
    of_empty = _sample_losses(Groups(nothing, (), compact=False), logits[:0], shares[:0], fills, weight)[0]

    samples, occupied = math.prod(groups.sizes), groups.occupied.pattern
    if reduction != "none":
        summed = losses.sum() + (of_empty * (samples - groups.count) if samples > groups.count else 0)
        return (summed / samples if reduction == "mean" else summed).to(probe.dtype)
    if len(groups.kept) < 2:
        is_occupied = to_dense(wrap(occupied, torch.ones_like(losses, dtype=torch.bool)))
        return torch.where(is_occupied, to_dense(wrap(occupied, losses)), of_empty).to(probe.dtype)
    if weight is not None and needs_gradient(weight):
        raise NotImplementedError(
            "these losses are sparse, and their fill is a constant that would drop the weight's derivative: "
            "use reduction='sum' or 'mean', or detach the weight"
        )
    return wrap(occupied, losses.to(probe.dtype), evaluate(lambda: of_empty.detach().to(probe.dtype)))
