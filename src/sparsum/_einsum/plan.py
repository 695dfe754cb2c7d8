"""The public face of einsum: plans, their cache, and the functions that use them."""

import functools
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparsum._autograd.primitive import is_traced
from sparsum._einsum import report, saved
from sparsum._einsum import semiring as semirings
from sparsum._einsum.equation import EinsumError, Equation, from_sublists, parse
from sparsum._einsum.estimates import Statistics
from sparsum._einsum.execute import execute, in_one_dtype
from sparsum._einsum.program import Program, lower
from sparsum._einsum.search import best_program, checked_path
from sparsum._einsum.statistics import gather_statistics
from sparsum._einsum.terms import Term
from sparsum._kernels import PLAIN
from sparsum._kernels.pairwise import has_tiles
from sparsum._kernels.semirings import OR_AND
from sparsum._ops.common import checks
from sparsum._ops.create.construct import asarray, is_foreign_sparse
from sparsum._pattern import Pattern, Shape
from sparsum._tensor import SparseTensor, eager_only, implements, unpacked
from sparsum._tensor.fill import require_zero_fill
from sparsum._torch import guard_for, transforms_active

# Enough for every contraction of a large model. A plan holds a few tables of offsets, and no tensor of the user's.
MOST_PLANS = 256
_NO_PATTERN = Pattern("coo", (), torch.empty(0, 0, dtype=torch.int64, device="cpu"))


def _term(operand: Any) -> Term:
    if type(operand) in PLAIN and operand.layout is torch.strided and not operand.is_nested:
        return Term(None, operand)
    if not isinstance(operand, SparseTensor):
        if not is_foreign_sparse(operand):
            return Term(None, checks.as_dense(operand, "an operand of einsum"))
        operand = asarray(operand)
    pattern, values, fill = unpacked(operand)
    if fill != 0:
        require_zero_fill("einsum", operand)
    return Term(pattern, values)


def _shapes(terms: Sequence[Term]) -> tuple[Shape, ...]:
    shapes = tuple(values.shape if pattern is None else pattern.shape for pattern, values in terms)
    # A plan is made for definite sizes, so a compiled graph is too.
    return shapes if type(terms[0].values) in PLAIN else tuple(tuple(map(int, shape)) for shape in shapes)


def _tiles_suit(terms: Sequence[Term]) -> bool:
    values = terms[0].values
    return has_tiles(values.dtype, values.device) and not is_traced(*(term.values for term in terms))


def _arguments(first: Any, rest: tuple[Any, ...]) -> tuple[str, Sequence[Any]]:
    if not isinstance(first, str):
        return from_sublists((first, *rest))
    # torch also takes the operands in one list.
    is_list = len(rest) == 1 and isinstance(rest[0], list | tuple)
    return first, rest[0] if is_list and ("," in first or any(isinstance(x, Tensor) for x in rest[0])) else rest


_parsed = functools.lru_cache(MOST_PLANS)(parse)


@functools.lru_cache(MOST_PLANS)
def _cached_program(
    text: str, shapes: tuple[Shape, ...], statistics: Statistics, optimize: Any, tiles: bool
) -> Program:
    return best_program(_parsed(text, shapes), statistics, optimize, tiles)


def _program(text: str, shapes: tuple[Shape, ...], statistics: Statistics, optimize: Any, tiles: bool) -> Program:
    if callable(optimize):  # An optimiser has state, and may well find a better path next time.
        return best_program(_parsed(text, shapes), statistics, optimize, tiles)
    if optimize is None or isinstance(optimize, bool):  # NumPy's spellings
        in_order = [(0, 1), *((left - 1, 0) for left in range(len(shapes) - 1, 1, -1))]
        optimize = in_order if optimize is False and len(shapes) > 2 else "auto"
    choice = optimize if isinstance(optimize, str) else checked_path(optimize, len(shapes))
    return _cached_program(text, shapes, statistics, choice, tiles)


class Plan:
    """An order of contraction for one equation and its shapes, made by `einsum_plan` or `Plan.load`.

    Call it on operands of those shapes, sparse or dense. `print` shows its steps.
    """

    def __init__(self, program: Program) -> None:
        self._program = program
        self._dense_programs: dict[bool, Program] = {}

    @property
    def path(self) -> list[tuple[int, ...]]:
        """The order, in opt_einsum's form. A fused step names more than two operands."""
        return list(self._program.path)

    @property
    def flops(self) -> int:
        """Operations as opt_einsum counts them: exact for dense operands, and estimated from sparse ones' entries."""
        return report.flops(self._program)

    @property
    def largest_intermediate(self) -> int:
        """The elements in the largest array that a step makes, the result included."""
        return report.largest_intermediate(self._program)

    def __str__(self) -> str:
        return report.describe(self._program)

    def __repr__(self) -> str:
        return f"<sparsum.Plan {self._program.equation}>"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan as JSON. The file appears whole or not at all."""
        saved.save(self._program, path)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Plan":
        """Read and check a saved plan. Nothing is searched for, and nothing in the file is run."""
        return cls(saved.load(path))

    @eager_only
    def __call__(self, *operands: Any) -> Tensor:
        equation, path, terms = self._program.equation, self._program.path, list(map(_term, operands))
        if len(terms) != len(equation.shapes) or _shapes(terms) != equation.shapes:
            raise _misfit(equation, terms)
        terms, dtype = in_one_dtype(terms)
        patterns, tiles = [term.pattern for term in terms], _tiles_suit(terms)
        if any(patterns):
            statistics = gather_statistics(equation, patterns, len(terms) > 2)
            return execute(_cached_program(str(equation), equation.shapes, statistics, path, tiles), terms, dtype)
        if tiles not in self._dense_programs:
            self._dense_programs[tiles] = lower(equation, Statistics((None,) * len(terms)), path, tiles)
        return execute(self._dense_programs[tiles], terms, dtype)


def _misfit(equation: Equation, terms: Sequence[Term]) -> EinsumError:
    if len(terms) != len(equation.shapes):
        return EinsumError(f"the plan {equation} is for {len(equation.shapes)} operand(s), but got {len(terms)}")
    pairs = enumerate(zip(equation.shapes, _shapes(terms), strict=True))
    operand, planned, given = next((i, planned, given) for i, (planned, given) in pairs if planned != given)
    labels, problem = equation.inputs[operand], ""
    if len(given) == len(planned):
        dim = next(dim for dim in range(len(given)) if given[dim] != planned[dim])
        problem = (
            f"label {labels[dim]!r} has size {given[dim]} in operand {operand}, but size {planned[dim]} in the plan; "
        )
    return EinsumError(
        f"{problem}operand {operand} ({labels!r}) has the shape {tuple(given)}, not {planned}: "
        "make a plan for these shapes, to which you can pass optimize=plan.path"
    )


@eager_only
def einsum_plan(equation: Any, *operands: Any, optimize: Any = "auto") -> Plan:
    """Plan a contraction without running it. Each operand is a tensor, or the shape of a dense one."""
    text, given = _arguments(equation, operands)
    terms = [None if isinstance(x, list | tuple) else _term(x) for x in given]
    shapes = tuple(
        checks.checked_shape(x) if term is None else _shapes([term])[0] for x, term in zip(given, terms, strict=True)
    )
    statistics = gather_statistics(_parsed(text, shapes), [term and term.pattern for term in terms], True)
    return Plan(_program(text, shapes, statistics, optimize, True))


def distributed_among(operands: Sequence[Any]) -> Any:
    """The first distributed array, or None. Its layer lies above this one, so it is known by an attribute."""
    for operand in operands:
        if not isinstance(operand, Tensor) and hasattr(type(operand), "larray"):
            return operand
    return None


@eager_only
def _einsum(equation: Any, *operands: Any, optimize: Any = "auto") -> Tensor:
    text, given = _arguments(equation, operands)
    if not given:
        raise EinsumError(f"the equation {text!r} has {text.count(',') + 1} operand(s), but 0 were given")
    if (split := distributed_among(given)) is not None:
        return split.__torch_function__(torch.einsum, (), (text, *given), {"optimize": optimize})  # type: ignore[no-any-return]
    found = list(map(_term, given))
    patterns, values = zip(*found, strict=True)
    # The first pattern, if there is one, keeps the programs that have run on it.
    home = next(filter(None, patterns), _NO_PATTERN).store
    key = text, optimize if type(optimize) is str else None, *[x and (x.format, x.store.serial) for x in patterns]
    for fits, program in home.bound.get(key, ()):
        if fits(*values):
            return execute(program, found, values[0].dtype)
    # Bools become integers only once it is known that a step has no kernel for them.
    is_bool = any(patterns) and all(x.dtype == torch.bool for x in values) and not is_traced(*values)
    terms, dtype = (found, torch.bool) if is_bool else in_one_dtype(found)
    shapes = _shapes(terms)
    statistics = gather_statistics(_parsed(text, shapes), patterns, len(terms) > 2)
    program = _program(text, shapes, statistics, optimize, _tiles_suit(terms))
    if is_bool:
        checks.check_same_device(*values)
        kinds = {(step.kernel, len(step.nodes)) for _, step in program.steps}
        if kinds and kinds <= {("SpMM", 2), ("SpGEMM", 2)} and all(len(shape) <= 2 for shape in shapes):
            return semirings.contract(OR_AND, program.equation, found, program.path)
        terms, dtype = in_one_dtype(found)
    if terms is found and key[1] is not None and not (is_traced(*values) or transforms_active()):
        home.bind(key, (guard_for(*values), program))
    return execute(program, terms, dtype)


implements(torch.einsum)(_einsum)


def _torch_agrees(equation: str, operands: Sequence[Any]) -> bool:
    """Whether torch.einsum would hand these back to us, or else needs none of our additions to its language."""
    if any(isinstance(x, SparseTensor) for x in operands):
        return True
    if not all(isinstance(x, Tensor) and x.layout is torch.strided for x in operands):
        return False
    has_one_dtype = all(x.dtype == operands[0].dtype and x.dtype != torch.bool for x in operands)
    return has_one_dtype and not any(digit in equation for digit in "0123456789")


@eager_only
def _under_semiring(equation: Any, operands: tuple[Any, ...], optimize: Any, name: str) -> Tensor:
    text, given = _arguments(equation, operands)
    if (split := distributed_among(given)) is not None:
        return split.__torch_function__(einsum, (), (text, *given), {"semiring": name})  # type: ignore[no-any-return]
    given = [asarray(x) if is_foreign_sparse(x) and not isinstance(x, SparseTensor) else x for x in given]
    ring = semirings.checked_semiring(name, given)
    checks.check_same_device(*given)
    terms = [Term(*unpacked(x)[:2]) if isinstance(x, SparseTensor) else _term(x) for x in given]
    parsed = _parsed(text, shapes := _shapes(terms))
    statistics = gather_statistics(parsed, [term.pattern for term in terms], len(terms) > 2)
    return semirings.contract(ring, parsed, terms, _program(text, shapes, statistics, optimize, False).path)


def einsum(equation: Any, *operands: Any, optimize: Any = "auto", semiring: str | None = None) -> Tensor:
    """torch.einsum for any mix of dense and sparse operands, planned on their entries and differentiable in all.

    Labels are letters, digits or any non-ASCII characters. `optimize` is "auto", the name of one of opt_einsum's
    optimisers, an optimiser object, or a path.

    Args:
        semiring: As in `matmul`.
    """
    if semiring is not None:
        return _under_semiring(equation, operands, optimize, semiring)
    if torch.compiler.is_dynamo_compiling() and isinstance(equation, str) and equation.isascii() and optimize == "auto":
        given = _arguments(equation, operands)[1]
        if _torch_agrees(equation, given):
            return torch.einsum(equation, *given)  # Which a graph can hold.
    return _einsum(equation, *operands, optimize=optimize)
