"""The dispatch tables. Operations are caught above autograd; below it, only what the engine calls is served."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from sparsum._torch import HIDDEN_ATTRIBUTES, HIDDEN_METHODS, built_in_functions

Handler = TypeVar("Handler", bound=Callable[..., Any])


class Table(dict[Any, Callable[..., Any]]):
    """A handler for each function. A second would win or lose by the order of imports, so it is refused."""

    def __setitem__(self, function: Any, handler: Callable[..., Any]) -> None:
        if self.setdefault(function, handler) is not handler:
            raise RuntimeError(f"{function} has a handler already, {self[function]}: change that one")

    def register(self, *targets: Any) -> Callable[[Handler], Handler]:
        def register(handler: Handler) -> Handler:
            for function in (function for target in targets for function in spellings(target)):
                self[function] = handler
            return handler

        return register


# Torch functions and Tensor methods, and by name the methods that only a SparseTensor has.
FUNCTIONS = Table()
# ATen operators that autograd's engine calls on gradients.
OPERATORS = Table()


def original(name: str) -> Any:
    """`torch.<name>` as torch defines it. PyTorch Geometric rebinds some names to wrappers, which call this."""
    public = getattr(torch, name, None)
    if public is None or name in torch.functional.__all__:
        return public
    return getattr(built_in_functions, name, public)


def spellings(target: Any) -> list[Any]:
    """A name stands for both the torch function and the Tensor method, where they exist."""
    if not isinstance(target, str):
        return [target]
    found = [function for function in (original(target), getattr(Tensor, target, None)) if callable(function)]
    if not found:
        raise AttributeError(f"torch has no function or method named {target}")
    return found


def attribute(name: str, operator: str) -> tuple[Any, Any]:
    """The getter of a Tensor's attribute, and the ATen operator that Dynamo records for it from torch 2.14 on."""
    return getattr(Tensor, name).__get__, getattr(torch.ops.aten, operator)


def implements(*targets: Any) -> Callable[[Handler], Handler]:
    """Register a handler, which gets the call's own arguments. It may call torch on sparse tensors in turn."""
    return FUNCTIONS.register(*targets)


def method(handler: Handler) -> Handler:
    """Register the body of the SparseTensor method of the same name."""
    FUNCTIONS[handler.__name__] = handler
    return handler


def unsupported(function: Any) -> NotImplementedError:
    name = torch.overrides.resolve_name(function) or getattr(function, "__name__", function)
    return NotImplementedError(f"{name} does not take a SparseTensor: call to_dense() first, if the dense tensor fits")


# What may run on the wrapper itself, since it reads no elements. Anything else could follow its null data pointer.
_ATTRIBUTES = f"""
    shape dtype device ndim layout itemsize names requires_grad grad grad_dtype grad_fn is_leaf retains_grad output_nr
    is_cpu is_cuda is_meta is_mps is_xpu is_xla is_mtia is_maia is_ipu is_vulkan is_sparse is_sparse_csr is_quantized
    is_mkldnn is_nested {HIDDEN_ATTRIBUTES}
"""
_METHODS = f"""
    size dim ndimension numel nelement element_size get_device stride storage_offset is_contiguous untyped_storage
    is_floating_point is_complex is_signed is_conj is_neg is_inference is_same_size has_names result_type
    requires_grad_ retain_grad register_hook register_post_accumulate_grad_hook __len__ __hash__ __dir__
    {HIDDEN_METHODS}
"""
METADATA = {
    getattr(getattr(Tensor, name), access)
    for name in _ATTRIBUTES.split()
    if hasattr(Tensor, name)
    for access in ("__get__", "__set__", "__delete__")
} | {getattr(owner, name) for name in _METHODS.split() for owner in (torch, Tensor) if hasattr(owner, name)}
