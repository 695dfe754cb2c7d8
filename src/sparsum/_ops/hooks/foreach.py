"""The functions over lists of tensors that optimisers, gradient clipping and GradScaler call."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sparsum._tensor import SparseTensor, implements
from sparsum._tensor.fill import require_zero_fill
from sparsum._tensor.mutation import check_writable, note_write
from sparsum._torch import hidden_functions, unscale_gradients

# The arguments, in torch's order, that a single tensor's function takes by position. It names them differently.
OPERANDS = "self tensor1 tensors1 tensor2 other exponent src mat2 weight weights value scalar scalars ord dtype"


def _scaled(name: str) -> Callable[..., Any]:
    return lambda input, tensor1, tensor2, value=1: getattr(input, name)(tensor1, tensor2, value=value)


# Where one tensor's share of the work is not simply its method of the same name.
SPECIAL: dict[str, Callable[..., Any]] = {
    **{name: _scaled(name) for name in ("addcmul", "addcmul_", "addcdiv", "addcdiv_")},
    "maximum": torch.clamp_min,
    "maximum_": Tensor.clamp_min_,
    "minimum": torch.clamp_max,
    "minimum_": Tensor.clamp_max_,
    "norm": lambda input, ord=2, dtype=None: torch.linalg.vector_norm(input, ord, dtype=dtype),
    "powsum": lambda input, ord=2, dtype=None: input.to(dtype).abs().pow(ord).sum(),
    "pow": torch.pow,
}


def _for_each(name: str, *args: Any, **kwargs: Any) -> Any:
    operands = [*args, *(kwargs.pop(key) for key in OPERANDS.split() if key in kwargs)]
    if name.startswith("addc") and len(operands) == 4 and isinstance(operands[3], Tensor) and operands[3].dim():
        operands[3] = operands[3].tolist()  # One scalar a tensor.
    lengths = {len(x) for x in operands if isinstance(x, list | tuple)}
    if len(lengths) != 1:
        raise RuntimeError(f"Tensor lists must have the same number of tensors, but have {sorted(lengths)}")
    function = SPECIAL.get(name) or getattr(Tensor, name)
    results = tuple(
        function(*(x[i] if isinstance(x, list | tuple) else x for x in operands), **kwargs) for i in range(*lengths)
    )
    return operands[0] if name.endswith("_") else results


def _refuse_fused(*args: Any, **kwargs: Any) -> None:
    raise NotImplementedError(
        "fused optimisers do not take a SparseTensor: drop fused=True, or train the plain values of ss.nn.SparseLinear"
    )


for _name in dir(torch):
    if _name.startswith("_foreach_") and (_own := _name.removeprefix("_foreach_")) in {*SPECIAL, *dir(Tensor)}:
        implements(getattr(torch, _name))(functools.partial(_for_each, _own))
implements(*hidden_functions("_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_"))(_refuse_fused)


@implements(unscale_gradients)
def unscale(gradients: Sequence[Tensor], found_inf: Tensor, inv_scale: Tensor) -> None:
    sparse = [x for x in gradients if isinstance(x, SparseTensor)]
    require_zero_fill("unscaling a gradient", *sparse)
    for gradient in sparse:
        check_writable(gradient)
    stored = [x._stored if isinstance(x, SparseTensor) else x for x in gradients]
    unscale_gradients(stored, found_inf, inv_scale)
    for gradient in sparse:
        note_write(gradient)
