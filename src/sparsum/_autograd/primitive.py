"""One definition of a multilinear kernel, and its routes: direct, autograd, torch.func and torch.compile."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, get_num_threads, is_grad_enabled
from torch.autograd import Function

from sparsum._kernels import PLAIN
from sparsum._kernels.backend import Bound
from sparsum._kernels.streams import on_this_stream
from sparsum._pattern import Pattern
from sparsum._torch import (
    any_requires_grad,
    dispatch_modes,
    dual_level_is_open,
    guard_for,
    is_legacy_batch,
    jit_is_tracing,
    transforms_active,
)

Options = tuple[int, ...]

_PLAIN_TYPES = frozenset(PLAIN)
_PRIMITIVES: dict[str, "Primitive"] = {}


def without_preamble(function: type[Function]) -> Callable[..., Any]:
    """Its `apply`, for calls outside torch.func on tensors that no transform has wrapped."""
    return super(Function, function).apply  # type: ignore[misc, no-any-return]


def needs_gradient(*tensors: Tensor) -> bool:
    return is_grad_enabled() and any_requires_grad(*tensors)


def is_differentiated(*tensors: Tensor) -> bool:
    """Whether any kind of derivative may be passing through these tensors."""
    return (any_requires_grad(*tensors) and is_grad_enabled()) or dual_level_is_open() or transforms_active()


def is_traced(*tensors: Tensor) -> bool:
    """Whether a tracer is watching. It sees operators, not launches, and its tensors may have no memory."""
    return bool(dispatch_modes() or jit_is_tracing()) or not _PLAIN_TYPES.issuperset(map(type, tensors))


class Primitive:
    """A function `(where, options, *operands) -> Tensor` that is linear in each operand.

    `where` is its structure: a pattern, an index array, or several. `adjoints[i]` has the same arguments with
    operand i replaced by the result's gradient and the others conjugated, and is written with primitives.
    Linearity gives forward-mode derivatives and batching for free. With a `shape` rule, and a pattern for
    `where`, the primitive can be compiled. `by_columns` says that each column of the last operand gives one column
    of the result, so that a batch of it is a single wider call.
    """

    def __init__(
        self,
        forward: Callable[..., Any],
        adjoints: Sequence[Callable[..., Tensor]],
        shape: Callable[..., Sequence[int]] | None = None,
        by_columns: bool = False,
    ) -> None:
        self.by_columns = by_columns
        self.name, self.forward, self.adjoints, self.shape = forward.__name__.lstrip("_"), forward, adjoints, shape
        self._eager, self._transformable = self._functions()
        _PRIMITIVES[self.name] = self

    def __call__(self, where: Any, options: Options, *operands: Tensor) -> Tensor:
        if transforms_active():
            return self._transformable.apply(where, options, *operands)  # type: ignore[no-any-return]
        if (is_grad_enabled() and any_requires_grad(*operands)) or dual_level_is_open():
            return self._eager.apply(where, options, *operands)  # type: ignore[no-any-return]
        return self._run(where, options, *operands)

    def _run(self, where: Any, options: Options, *operands: Tensor) -> Tensor:
        if self.shape and is_traced(*operands):
            return _OPERATOR(self.name, where.format, where.shape, where.taken_apart(), options, operands)
        return self.compute(where, options, *operands)

    def compute(self, where: Any, options: Options, *operands: Tensor) -> Tensor:
        return self.forward(where, options, *operands)  # type: ignore[no-any-return]

    def _functions(self) -> tuple[type[Function], type[Function]]:
        def prepare(ctx: Any, where: Any, options: Options, operands: Sequence[Tensor]) -> None:
            ctx.where, ctx.options = where, options
            ctx.set_materialize_grads(False)
            if len(operands) > 1:
                # An operand is needed only for the others' gradients, and may be overwritten if they are not.
                wanted, saved = ctx.needs_input_grad[2:], list[Tensor | None](operands)
                if (count := wanted.count(True)) == 1:
                    saved[wanted.index(True)] = None
                ctx.save_for_backward(*saved if count else ())
                ctx.save_for_forward(*operands)

        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
            prepare(ctx, inputs[0], inputs[1], inputs[2:])

        def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
            found: list[Tensor | None] = [None] * len(wanted := ctx.needs_input_grad)
            if gradient is None:
                return tuple(found)
            if is_legacy_batch(gradient):
                raise NotImplementedError(
                    "vectorize=True and is_grads_batched=True cannot pass through a sparse operation: "
                    "use torch.func.jacrev or torch.func.vmap, or leave the option out"
                )
            others = [x if x is None else x.conj() for x in ctx.saved_tensors]
            for i, adjoint in enumerate(self.adjoints):
                if wanted[2 + i]:
                    found[2 + i] = adjoint(ctx.where, ctx.options, *others[:i], gradient, *others[i + 1 :])
            return tuple(found)

        def jvp(ctx: Any, _where: None, _options: None, *tangents: Tensor | None) -> Tensor:
            operands = ctx.saved_tensors if len(tangents) > 1 else ()
            terms = [
                self(ctx.where, ctx.options, *operands[:i], tangent, *operands[i + 1 :])
                for i, tangent in enumerate(tangents)
                if tangent is not None
            ]
            return sum(terms[1:], terms[0])

        def vmap(info: Any, dims: Sequence[Any], where: Any, options: Options, *operands: Tensor) -> tuple[Tensor, int]:
            if self.by_columns and all(dim is None for dim in dims[2:-1]):
                columns = operands[-1].movedim(dims[-1], -1)
                result = self(where, options, *operands[:-1], columns.flatten(1))
                return result.unflatten(1, columns.shape[1:]), columns.dim() - 1

            def sample(i: int) -> list[Tensor]:
                return [x if dim is None else x.select(dim, i) for x, dim in zip(operands, dims[2:], strict=True)]

            return torch.stack([self(where, options, *sample(i)) for i in range(info.batch_size)]), 0

        def forward(*inputs: Any) -> Tensor:
            return self._run(*inputs)

        def forward_with_context(ctx: Any, where: Any, options: Options, *operands: Tensor) -> Tensor:
            prepare(ctx, where, options, operands)
            return self._run(where, options, *operands)

        def define(**methods: Callable[..., Any]) -> type[Function]:
            name = self.name.title().replace("_", "")
            return type(name, (Function,), {key: staticmethod(method) for key, method in methods.items()})

        # torch.func needs `setup_context`, which costs eager code four times as much a call.
        return (
            define(forward=forward_with_context, backward=backward, jvp=jvp),
            define(forward=forward, setup_context=setup_context, backward=backward, jvp=jvp, vmap=vmap),
        )


class BoundPrimitive(Primitive):
    """A primitive whose `forward` binds: it returns the function of such operands, and the pattern keeps that.

    That function must not hold the pattern. A later call checks that its operands are alike, and runs it.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._record = without_preamble(self._eager)

    def ready(self, pattern: Pattern, options: Options, *operands: Any) -> Bound | None:
        """The whole call, derivatives and all, if operands like these have passed here before."""
        if type(unchecked := operands[-1]) in _PLAIN_TYPES and unchecked.is_nested:
            return None
        for fits, threads, has_history, run in pattern.store.bound.get((self, options, pattern.format), ()):
            if fits(*operands) and threads == get_num_threads():
                if (has_history and is_grad_enabled()) or dual_level_is_open():
                    return functools.partial(self._record, pattern, options)
                return run  # type: ignore[no-any-return]
        return None

    def __call__(self, where: Pattern, options: Options, *operands: Tensor) -> Tensor:
        if run := self.ready(where, options, *operands):
            return run(*operands)
        if is_differentiated(*operands) or is_traced(*operands):
            return super().__call__(where, options, *operands)
        return self._bind(where, options, operands, is_kept=True)(*operands)

    def _run(self, where: Pattern, options: Options, *operands: Tensor) -> Tensor:
        return (self._find(where, options, operands) or functools.partial(super()._run, where, options))(*operands)

    def _find(self, pattern: Pattern, options: Options, operands: Sequence[Tensor]) -> Bound | None:
        for fits, threads, _, run in pattern.store.bound.get((self, options, pattern.format), ()):
            if fits(*operands) and threads == get_num_threads():
                return run  # type: ignore[no-any-return]
        return None

    def compute(self, where: Pattern, options: Options, *operands: Tensor) -> Tensor:
        run = self._find(where, options, operands)
        return (run or self._bind(where, options, operands, not (transforms_active() or is_traced(*operands))))(
            *operands
        )

    def _bind(self, pattern: Pattern, options: Options, operands: Sequence[Tensor], is_kept: bool) -> Bound:
        run: Bound = self.forward(pattern, options, *operands)
        if is_kept and not (pattern.store.is_cuda and torch.cuda.is_current_stream_capturing()):
            fits = on_this_stream(guard_for(*operands), pattern.device)
            entry = fits, get_num_threads(), any_requires_grad(*operands), run
            pattern.store.bind((self, options, pattern.format), entry)
        return run


def _run_operator(
    name: str, format: str, shape: list[int], arrays: list[Tensor], options: list[int], operands: list[Tensor]
) -> Tensor:
    pattern = Pattern.rejoined(format, shape, *arrays)
    return _PRIMITIVES[name].compute(pattern, tuple(options), *operands).contiguous()  # As the graph expects.


def _fake_operator(
    name: str, format: str, shape: list[int], arrays: list[Tensor], options: list[int], operands: list[Tensor]
) -> Tensor:
    rule = _PRIMITIVES[name].shape
    assert rule is not None
    return operands[0].new_empty(rule(Pattern(format, shape, *arrays), tuple(options), *operands))


_LIBRARY = torch.library.Library("sparsum", "DEF")


def operator(schema: str, run: Callable[..., Tensor], fake: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Register a function for compiled graphs to call. torch.library.custom_op would import the whole compiler."""
    # The compiler's own CUDA graphs copy each input to one address, where a pattern would meet another's cache.
    name = _LIBRARY.define(schema, tags=(torch.Tag.cudagraph_unsafe,))
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"sparsum::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.sparsum, name).default  # type: ignore[no-any-return]


_OPERATOR = operator(
    "primitive(str name, str format, SymInt[] shape, Tensor[] arrays, int[] options, Tensor[] operands) -> Tensor",
    _run_operator,
    _fake_operator,
)
