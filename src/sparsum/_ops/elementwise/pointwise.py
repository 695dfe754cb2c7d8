"""torch's elementwise functions, as tables. Each name brings its method, in-place and `out=` forms."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sparsum._ops.common import checks
from sparsum._ops.common.convert import densified
from sparsum._ops.common.precision import autocast_as
from sparsum._ops.elementwise.apply import Function, annihilating, everywhere
from sparsum._tensor import SparseTensor, implements
from sparsum._tensor.dispatch import attribute, spellings
from sparsum._tensor.mutation import as_view, in_place

GENERAL = """
    abs absolute acos acosh angle arccos arccosh arcsin arcsinh arctan arctanh asin asinh atan atanh bitwise_not ceil
    cos cosh deg2rad digamma erf erfc erfinv exp exp2 expm1 fix floor frac i0 isfinite isinf isnan
    isneginf isposinf isreal lgamma log log10 log1p log2 logical_not logit mvlgamma nan_to_num neg negative polygamma
    rad2deg reciprocal round rsqrt sgn sigmoid sign signbit sin sinc sinh sqrt square tan tanh trunc

    arctan2 atan2 bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor complex copysign float_power
    floor_divide fmax fmin fmod gcd heaviside hypot igamma igammac lcm ldexp logaddexp logaddexp2 logical_or
    logical_xor maximum minimum nextafter polar pow remainder rsub xlogy

    clamp clamp_max clamp_min clip lerp celu hardshrink relu selu threshold
"""
COMPARISONS = "eq ge greater greater_equal gt isclose le less less_equal lt ne not_equal"
CONJUNCTIONS = "bitwise_and logical_and"
SPECIAL = """
    airy_ai bessel_j0 bessel_j1 bessel_y0 bessel_y1 chebyshev_polynomial_t chebyshev_polynomial_u chebyshev_polynomial_v
    chebyshev_polynomial_w digamma entr erf erfc erfcx erfinv exp2 expit expm1 gammainc gammaincc gammaln
    hermite_polynomial_h hermite_polynomial_he i0 i0e i1 i1e laguerre_polynomial_l legendre_polynomial_p log1p log_ndtr
    logit modified_bessel_i0 modified_bessel_i1 modified_bessel_k0 modified_bessel_k1 multigammaln ndtr ndtri polygamma
    psi round scaled_modified_bessel_k0 scaled_modified_bessel_k1 shifted_chebyshev_polynomial_t
    shifted_chebyshev_polynomial_u shifted_chebyshev_polynomial_v shifted_chebyshev_polynomial_w sinc
    spherical_bessel_j0 xlog1py xlogy zeta
"""
ACTIVATIONS = """
    celu elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish relu relu6 selu silu softplus
    softshrink softsign tanhshrink threshold
"""


def _handler(function: Function, apply: Callable[..., Tensor]) -> Function:
    """Every argument is treated as an operand. Those that are not tensors pass through unchanged."""

    def handle(*args: Any, **kwargs: Any) -> Tensor:
        if kwargs.pop("inplace", False):
            return in_place(handle)(*args, **kwargs)
        if not kwargs:
            return apply(function, *args)

        def call(*operands: Any) -> Tensor:
            return function(*operands[: len(args)], **dict(zip(kwargs, operands[len(args) :], strict=True)))

        return apply(call, *args, *kwargs.values())

    return handle


# One function may stand under several names.
_TABLE: dict[Function, Function] = {}


def _register(names: str, apply: Callable[..., Tensor], owners: tuple[Any, ...] = (torch, Tensor)) -> None:
    for name in names.split():
        for owner in owners:
            if function := getattr(owner, name, None):
                handler = _TABLE.setdefault(function, _handler(function, apply))
                if writing := getattr(owner, f"{name}_", None):
                    _TABLE.setdefault(writing, in_place(handler))


_register(GENERAL, everywhere)
_register(COMPARISONS, functools.partial(everywhere, scalar_tensors=True))
_register(CONJUNCTIONS, annihilating)
_register(SPECIAL, everywhere, (torch.special,))
_register(ACTIVATIONS, everywhere, (functional,))
for _function, _handle in _TABLE.items():
    implements(_function)(_handle)


@implements("prelu")
@functools.partial(autocast_as, torch.prelu)
def prelu(input: Tensor, weight: Tensor) -> Tensor:
    weight = densified(weight)
    # torch checks the weight against the channels, and needs no other dimension for that.
    probe = [size if dim == 1 and weight.numel() != 1 else 1 for dim, size in enumerate(input.shape)]
    torch.prelu(input.new_zeros(()).expand(probe), weight.detach())
    return torch.where(input > 0, input, input * weight.reshape(probe))


@implements(functional.glu)
def glu(input: SparseTensor, dim: int = -1) -> Tensor:
    dim = checks.checked_dim(dim, input.dim())
    if not input.dim() or input.shape[dim] % 2 or not input.is_floating_point():
        raise RuntimeError(
            f"glu needs floats and an even size in dimension {dim}, but got {input.dtype} of shape {tuple(input.shape)}"
        )
    signal, gate = input.tensor_split(2, dim)
    return signal * gate.sigmoid()


@implements("frexp")
def frexp(input: SparseTensor) -> Any:
    parts: Any = [everywhere(lambda x, part=part: x.frexp()[part], input) for part in (0, 1)]
    return torch.return_types.frexp(parts)


def _view_of(function: Function, input: SparseTensor) -> Tensor:
    """Dense torch gives a view of a complex tensor, and a real tensor itself."""
    if not input.is_complex() and function is not torch.imag:
        return input
    result = everywhere(lambda x: function(x).resolve_conj(), input)
    assert isinstance(result, SparseTensor)
    return as_view(result)


for _function in (torch.conj, torch.real, torch.imag):
    _targets = (
        spellings("conj") if _function is torch.conj else [_function, getattr(Tensor, _function.__name__).__get__]
    )
    implements(*_targets)(functools.partial(_view_of, _function))


@implements("positive")
def positive(input: SparseTensor) -> Tensor:
    input._stored.positive()  # torch refuses bool.
    return input


@implements("conj_physical")
def conj_physical(input: SparseTensor) -> Tensor:
    return everywhere(torch.conj_physical, input) if input.is_complex() else input


implements("conj_physical_")(in_place(conj_physical))
implements("resolve_conj", "resolve_neg")(lambda input: input)
implements("adjoint", *attribute("mH", "mH"))(lambda input: input.mT.conj())


@implements(*attribute("H", "matrix_H"))
def hermitian(tensor: SparseTensor) -> Tensor:
    if tensor.dim() not in (0, 2):
        raise RuntimeError(f"tensor.H is only supported on matrices (2-D tensors). Got {tensor.dim()}-D tensor.")
    return tensor.T.conj()
