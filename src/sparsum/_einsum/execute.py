"""Running a program on tensors."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from sparsum._autograd.contractions import contractor
from sparsum._autograd.moves import collect, gather
from sparsum._einsum import gathering, joining
from sparsum._einsum.equation import EinsumError
from sparsum._einsum.program import Program
from sparsum._einsum.report import step_equation
from sparsum._einsum.steps import Step
from sparsum._einsum.terms import Sizes, Term, dims_of, flattened, reordered, summed, tidied
from sparsum._kernels.arrays import HUGE_PAGES_FROM, require_memory
from sparsum._ops.common import checks
from sparsum._ops.common.precision import autocast
from sparsum._pattern import Pattern
from sparsum._pattern.arrange import convert, format_for
from sparsum._tensor import SparseTensor, wrap
from sparsum._tensor.mutation import as_view
from sparsum._torch import autocast_is_on

KERNELS: dict[str, Callable[[Step, Sequence[Term], Sizes], Term]] = {
    "sum": lambda step, terms, _: summed(step.nodes[0], terms[0], step.result),
    **dict.fromkeys(("gather", "SpMM", "SDDMM", "MTTKRP"), gathering.gathered),
    "gather and GEMM": gathering.buffered,
    "merge": joining.merged,
    "SpGEMM": joining.multiplied,
    "masked SpGEMM": joining.masked,
}


def in_one_dtype(terms: list[Term]) -> tuple[list[Term], torch.dtype]:
    """The operands in the dtype that the kernels work in, and the result's dtype."""
    if autocast_is_on():
        terms = [Term(pattern, autocast(values)) for pattern, values in terms]
    dtypes = {values.dtype for _, values in terms}
    if not all(values.is_cpu for _, values in terms):
        checks.check_same_device(*(values for _, values in terms))
    dtype = functools.reduce(torch.promote_types, dtypes)
    working = torch.int64 if dtype == torch.bool else dtype
    return terms if dtypes == {working} else [Term(pattern, x.to(working)) for pattern, x in terms], dtype


def _check_sizes(program: Program, values: Tensor) -> None:
    if (number := program.uncountable_step) is not None:
        raise EinsumError(
            f"step {number + 1} ({step_equation(program.steps[number][1])}) makes a sparse intermediate with more "
            "positions than int64 can count: drop the empty rows and columns, or work on a part at a time"
        )
    if program.certain_size * values.itemsize >= HUGE_PAGES_FROM:
        step = program.steps[program.certain_step][1]
        what = f"step {program.certain_step + 1} ({step_equation(step)}), with {program.certain_size:,} elements,"
        require_memory(program.certain_size * values.itemsize, values.device, what)


def _finished(program: Program, term: Term, like: Pattern | None) -> Tensor:
    labels, output = program.last.labels, program.equation.output
    if term.pattern is None and not program.is_sparse:
        return term.values if labels == output else term.values.permute(dims_of(output, labels))
    if term.pattern is None:
        term = Term(Pattern.from_sorted(term.values.new_empty((0, 1), dtype=torch.int64), ()), term.values[None])
    pattern, values = flattened(term)
    is_fresh = bool({step.kernel for _, step in program.steps} - {"sum"})
    if like is not None and pattern is like and program.is_sparse and labels == output and is_fresh:
        return wrap(pattern, values)
    if not program.is_sparse:
        return collect(pattern, dims_of(output, labels), values)
    assert like is not None
    pattern, values = reordered(pattern, values, dims_of(output, labels))
    pattern, source = convert(pattern, format_for(pattern.shape, like))
    # With no step in between, the values may still be the operand's own.
    return wrap(pattern, gather(values, source, distinct=True) if is_fresh or source is not None else values.clone())


def execute(program: Program, operands: Sequence[Term], dtype: torch.dtype) -> Tensor:
    """Run a program that was made for these operands, which are in one dtype."""
    patterns, arrays = zip(*operands, strict=True)
    equation, like = program.equation, next(filter(None, patterns), None)
    if program.widens and not (dtype.is_floating_point or dtype.is_complex):
        operands, dtype = [Term(pattern, x.long()) for pattern, x in operands], torch.int64
    _check_sizes(program, operands[0].values)
    if like is not None and like.store.matrix and (sums := gathering.over_heads(equation, operands)) is not None:
        return sums.to(dtype)
    terms = dict(enumerate(operands))
    for number, pattern in enumerate(patterns):
        if pattern and pattern.major:
            terms[number] = Term(pattern.T, operands[number].values)
    for number in program.untidy:
        is_transposed = (profile := program.statistics.profiles[number]) and profile.transposed
        terms[number] = tidied(terms[number], equation.inputs[number][:: -1 if is_transposed else 1], equation.sizes)
    contract = None
    for number, (inputs, step) in enumerate(program.steps, len(operands)):
        if step.pairing is not None:
            contract = contract or contractor(*arrays)
            terms[number] = Term(None, contract(step.pairing, terms.pop(inputs[0]).values, terms.pop(inputs[1]).values))
        else:
            try:
                terms[number] = KERNELS[step.kernel](step, list(map(terms.pop, inputs)), equation.sizes)
            except MemoryError as error:
                raise MemoryError(f"in step {number - len(operands) + 1} ({step_equation(step)}), {error}") from None
        if dtype is torch.bool:  # A count of paths would wrap round to 0 in a long network.
            terms[number] = Term(terms[number].pattern, terms[number].values.clamp(max=1))
    result = _finished(program, terms.popitem()[1], like)
    if dtype != operands[0].values.dtype:
        result = result.to(dtype)
    # Without a step torch returns a view, so a write to this copy would be lost.
    return as_view(result) if not program.steps and isinstance(result, SparseTensor) else result
