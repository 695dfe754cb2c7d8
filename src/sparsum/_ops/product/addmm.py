"""torch's other names for products, all written with matmul."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sparsum._kernels import arrays
from sparsum._ops.common.precision import autocast, autocast_as, rounded_once
from sparsum._ops.elementwise.apply import broadcast_shape, is_dense
from sparsum._pattern import Pattern
from sparsum._tensor import SparseTensor, implements, wrap
from sparsum._tensor.fill import require_zero_fill
from sparsum._tensor.mutation import in_place
from sparsum._torch import autocast_is_on

Product = Callable[[Tensor, Tensor], Tensor]


def _of_ranks(name: str, ranks: tuple[int, int], product: Product = torch.matmul) -> Callable[..., Tensor]:
    def handle(*args: Tensor, **named: Tensor) -> Tensor:
        a, b = (*args, *sorted(named.values(), key=lambda x: x is not named.get("input")))
        if (a.dim(), b.dim()) != ranks or (ranks == (3, 3) and len(a) != len(b)):
            raise RuntimeError(
                f"{name} needs operands of {ranks[0]} and {ranks[1]} dimensions with no broadcasting, "
                f"but got the shapes {tuple(a.shape)} and {tuple(b.shape)}: use matmul"
            )
        require_zero_fill(name, a, b)
        return product(a, b)

    return handle


PRODUCTS = {
    "mm": _of_ranks("mm", (2, 2)),
    "mv": _of_ranks("mv", (2, 1)),
    "bmm": _of_ranks("bmm", (3, 3)),
    "dot": _of_ranks("dot", (1, 1)),
    "vdot": _of_ranks("vdot", (1, 1), lambda a, b: a.conj() @ b),
    "outer": _of_ranks("outer", (1, 1), lambda a, b: a.unsqueeze(1) * b),
}
for _name, _handler in (*PRODUCTS.items(), ("ger", PRODUCTS["outer"])):
    implements(_name)(autocast_as(getattr(torch, _name), _handler) if _name in ("mv", "dot", "vdot") else _handler)


def add_scaled(input: Tensor, product: Tensor, beta: Any, alpha: Any) -> Tensor:
    """beta * input + alpha * product. As in torch, a beta of 0 ignores even NaN."""
    if broadcast_shape([input, product]) != product.shape:
        raise RuntimeError(f"the input's shape {tuple(input.shape)} does not broadcast to {tuple(product.shape)}")
    if autocast_is_on():
        input = autocast(input)
    if input.dtype != product.dtype:
        raise RuntimeError(f"the input is {input.dtype}, but the product is {product.dtype}: convert one with .to()")
    if not (product.is_floating_point() or product.is_complex()):
        beta, alpha = (bool(x) if product.dtype == torch.bool else int(x) for x in (beta, alpha))
    scaled = (
        input if beta == 1 else input * beta if beta != 0 else torch.where(input.new_tensor(False).bool(), input, 0)
    )
    return scaled.to(input.dtype) + (product if alpha == 1 else product * alpha)


def _plus(product: Product, names: tuple[str, str]) -> Callable[..., Tensor]:
    def handle(input: Tensor, *args: Tensor, beta: Any = 1, alpha: Any = 1, **named: Tensor) -> Tensor:
        factors = *args, *(named[name] for name in names[len(args) :])
        return rounded_once(lambda input, a, b: add_scaled(input, product(a, b), beta, alpha), input, *factors)

    return handle


for _name, _product, _names in [
    ("addmm", PRODUCTS["mm"], ("mat1", "mat2")),
    ("addmv", PRODUCTS["mv"], ("mat", "vec")),
    ("addr", PRODUCTS["outer"], ("vec1", "vec2")),
    ("baddbmm", PRODUCTS["bmm"], ("batch1", "batch2")),
    ("addbmm", lambda a, b: PRODUCTS["bmm"](a, b).sum(0, dtype=a.dtype), ("batch1", "batch2")),
]:
    implements(_name)(autocast_as(getattr(torch, _name), _plus(_product, _names)))
    implements(f"{_name}_")(in_place(autocast_as(getattr(Tensor, f"{_name}_"), _plus(_product, _names))))
implements(torch.sparse.addmm)(_plus(PRODUCTS["mm"], ("mat1", "mat2")))


@implements(functional.linear)
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if is_dense(input) and input.dim() and weight.dim() == 2 and getattr(weight, "format", None) == "coo":
        # Transposing COO sorts the values, and cannot be compiled.
        columns = input.reshape(input.shape[:-1].numel(), input.shape[-1]).t()
        product = (weight @ columns).t().contiguous().view(*input.shape[:-1], len(weight))
    else:
        product = input @ weight.t()
    return product if bias is None else add_scaled(bias, product, 1, 1)


@implements(torch.linalg.vecdot)
@functools.partial(autocast_as, torch.linalg.vecdot)
def vecdot(x: Tensor, y: Tensor, *, dim: int = -1) -> Tensor:
    require_zero_fill("vecdot", x, y)
    return rounded_once(lambda x, y: (x.conj() * y).sum(dim), x, y)


@implements(torch.linalg.multi_dot)
def multi_dot(tensors: Sequence[Tensor]) -> Tensor:
    if len(tensors) < 2 or any(x.dim() != 2 for x in tensors[1:-1]) or max(x.dim() for x in tensors) > 2:
        raise RuntimeError("multi_dot needs two or more matrices, of which only the first and last may be vectors")
    # From the dense end, every step is a cheap product with a thin operand.
    if isinstance(tensors[0], SparseTensor):
        return functools.reduce(lambda right, left: left @ right, reversed(tensors))
    return functools.reduce(operator.matmul, tensors)


@implements("matrix_power", torch.linalg.matrix_power)
def matrix_power(input: SparseTensor, n: int) -> Tensor:
    if input.dim() < 2 or input.shape[-1] != input.shape[-2]:
        raise RuntimeError(f"matrix_power needs square matrices, but the shape is {tuple(input.shape)}")
    if n < 0:
        raise NotImplementedError("matrix_power with n < 0 needs an inverse, which is dense: call to_dense() first")
    require_zero_fill("matrix_power", input)
    if n == 0:
        size = input.shape[-1]
        arrays.require_memory(size * (16 + 2 * input.itemsize), input.device, f"an identity matrix of {size:,} rows")
        ones = input.new_ones(size)
        diagonal = torch.arange(size, device=input.device).expand(2, -1)
        return wrap(Pattern.from_sorted(diagonal, (size, size), input.format), ones).expand(input.shape).clone()
    if n == 1:
        return input.clone()
    half = input if n < 4 else matrix_power(input, n // 2)
    return half @ half @ input if n % 2 else half @ half
