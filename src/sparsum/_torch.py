"""Every private name of PyTorch's that sparsum uses. They may change in any release, so none is taken for granted."""

import contextlib
import operator
import pkgutil
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])

# Each name, and whether this torch has it.
FOUND: dict[str, bool] = {}
PARAMETER_FLAG = "_is_param"
# The attributes and methods that torch calls on a tensor, and that read no elements.
HIDDEN_ATTRIBUTES = "_base _version _grad _grad_fn _cdata _backward_hooks _post_accumulate_grad_hooks"
HIDDEN_METHODS = "_is_view _is_zerotensor _has_compatible_shallow_copy_type"


class _Missing:
    """Stands for a name that is gone, and fails when it is used."""

    def __init__(self, message: str) -> None:
        self.message = message

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(self.message)


def _private(path: str, feature: str | None = None, otherwise: Any = None) -> Any:
    """The object at `path`. If it is gone, `feature` raises when it is used.

    What every call needs has a stand-in, `otherwise`. If that cannot serve a `feature`, the import says so.
    """
    try:
        found = pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        FOUND[path] = False
    else:
        FOUND[path] = True
        return found
    message = f"sparsum needs {path} for {feature}, but torch {torch.__version__} lacks it: upgrade sparsum"
    if otherwise is None:
        return _Missing(message)
    if feature:
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return otherwise


def _never(*_: Any) -> bool:
    return False


def _always(*_: Any) -> bool:
    return True


# The tensor subclass.
make_wrapper = _private("torch:Tensor._make_wrapper_subclass", "SparseTensor")
on_the_wrapper = _private("torch._C:DisableTorchFunctionSubclass", "a SparseTensor's attributes")
with_torch_function = _private("torch._C:_EnableTorchFunction", "gradients of a SparseTensor")
built_in_functions = _private("torch._C:_VariableFunctions", otherwise=torch)
copy_operator = _private("torch:ops.aten._to_copy.default", "moving a sparse gradient")
shallow_copy_operator = _private("torch:ops.aten._has_compatible_shallow_copy_type.default", "Module.to")

# What a tensor's memory is.
has_storage = _private("torch._C:_has_storage", otherwise=lambda tensor: not is_wrapped(tensor))
is_alias = _private("torch._C:_is_alias_of", otherwise=lambda a, b: a.untyped_storage() is b.untyped_storage())
is_view = _private("torch:Tensor._is_view", otherwise=_always)
is_zero_tensor = _private("torch:Tensor._is_zerotensor", otherwise=lambda tensor: not tensor.data_ptr())
native_indices = _private("torch:Tensor._indices", "reading torch's sparse COO tensors")
native_values = _private("torch:Tensor._values", "reading torch's sparse COO tensors")

# Autograd.
any_requires_grad = _private("torch._C:_any_requires_grad", otherwise=lambda *xs: any(x.requires_grad for x in xs))
version_of = _private("torch:Tensor._version.__get__", "gradients of a SparseTensor")
current_node = _private("torch._C:_current_autograd_node", "gradients of a SparseTensor")
_accumulator = _private("torch._C:_functions.AccumulateGrad", "gradients of a SparseTensor")
run_engine = _private("torch.autograd.graph:_engine_run_backward", otherwise=False)
is_legacy_batch = _private("torch._C._functorch:is_legacy_batchedtensor", otherwise=_never)
_forward_ad = vars(torch.autograd.forward_ad)
_private("torch.autograd.forward_ad:_current_level")

# torch.func.
transforms_active = _private("torch._C:_are_functorch_transforms_active", "torch.func", _never)
is_wrapped: Callable[[Tensor], bool] = _private("torch._C._functorch:is_functorch_wrapped_tensor", "torch.func", _never)
is_batched = _private("torch._C._functorch:is_batchedtensor", "torch.func")
unwrapped = _private("torch._C._functorch:get_unwrapped", "torch.func")
without_transforms = _private("torch._functorch.pyfunctorch:temporarily_clear_interpreter_stack", "torch.func")

# Tracing and compiling.
dispatch_modes = _private("torch._C:_len_torch_dispatch_stack", "tracing with make_fx", _never)
jit_is_tracing = _private("torch._C:_is_tracing", otherwise=torch.jit.is_tracing)  # type: ignore[attr-defined]
without_dispatch_modes = _private("torch.utils._python_dispatch:_disable_current_modes", "torch.compile")
unfunctional = _private("torch._subclasses.functional_tensor:mb_unwrap_functional_tensor", "torch.compile")
_set_strategy = _private("torch._C._dynamo.eval_frame:set_code_exec_strategy")
_strategy = _private("torch._C._dynamo.eval_frame:_FrameExecStrategy")
_skip = _private("torch._C._dynamo.eval_frame:_FrameAction.SKIP")


class _SlowGuards:
    def __init__(self, *tensors: Tensor, **_: None) -> None:
        self._seen = self._describe(tensors)

    @staticmethod
    def _describe(tensors: tuple[Any, ...]) -> Any:
        if not all(type(x) in (Tensor, torch.nn.Parameter) and x.layout is torch.strided for x in tensors):
            return object()
        if transforms_active() or dispatch_modes() or jit_is_tracing():
            return object()
        flags = Tensor.stride, Tensor.is_neg, Tensor.is_conj, is_zero_tensor
        return [(x.shape, x.dtype, x.device, x.requires_grad, *(flag(x) for flag in flags)) for x in tensors]

    def check(self, *tensors: Any) -> bool:
        return bool(self._describe(tensors) == self._seen)


def _empty_strided(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")


# What torch's own compiled code calls to check its inputs and to allocate, in a fraction of the usual time.
_guards = _private("torch._C._dynamo.guards:TensorGuards", otherwise=_SlowGuards)
empty_on_cpu: Callable[..., Tensor] = _private("torch._C._dynamo.guards:_empty_strided_cpu", otherwise=_empty_strided)
reinterpret: Callable[..., Tensor] = _private(
    "torch._C._dynamo.guards:_reinterpret_tensor", otherwise=lambda x, shape, strides: x.resize_(shape)
)


def _stream_handle(device: int) -> int:
    return torch.cuda.current_stream(device).cuda_stream


# Likewise for the current stream. Only a build for GPUs has it.
stream_handle: Callable[[int], int] = (
    _private("torch._C:_cuda_getCurrentRawStream", otherwise=_stream_handle)
    if torch.backends.cuda.is_built()
    else _stream_handle
)


@contextlib.contextmanager
def _autocast_disabled() -> Iterator[None]:
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        yield


# Mixed precision.
autocast_is_on = _private(
    "torch._C:_is_any_autocast_enabled", otherwise=lambda: any(map(torch.is_autocast_enabled, ("cpu", "cuda")))
)
without_autocast = _private("torch._C:_DisableAutocast", otherwise=_autocast_disabled)
unscale_gradients = _private("torch:_amp_foreach_non_finite_check_and_unscale_", "GradScaler")

# torch.nn and its loaders.
assert_on_device = _private("torch:_assert_async", "checking a SparseLinear's pattern between replicas")
fan_of = _private("torch.nn.init:_calculate_correct_fan", "kaiming_uniform_")
truncated_normal: Callable[..., Tensor] = _private("torch.nn.init:_no_grad_trunc_normal_", "trunc_normal_")
active_ddp = _private(
    "torch.nn.parallel:DistributedDataParallel._get_active_ddp_module", "SparseLinear on several ranks"
)
ddp_buckets = _private("torch.distributed:Reducer._get_zeros_like_grad_buckets", "resizing a SparseLinear under DDP")
legacy_save = _private("torch.serialization:_legacy_save")
collators = _private("torch.utils.data._utils.collate:default_collate_fn_map", "batches in DataLoader's workers", {})
_fetcher = _private("torch.utils.data._utils.fetch:_MapDatasetFetcher", otherwise=False)

# torch.distributed.
_group_backend = _private("torch.distributed:ProcessGroup._get_backend")


def gloo_timeout(group: Any) -> Any:
    """The time limit that the user gave a process group, or the default if it has no gloo or does not tell."""
    try:
        return _group_backend(group, torch.device("cpu")).options._timeout
    except (RuntimeError, AttributeError):
        return torch.distributed.default_pg_timeout


def hidden_functions(*names: str) -> list[Any]:
    """Those of torch's functions and methods with these private names that exist, for handlers to serve."""
    return [getattr(owner, name) for name in names for owner in (torch, Tensor) if hasattr(owner, name)]


def dual_level_is_open() -> bool:
    """Whether forward-mode AD may be at work. Yes is always a safe answer."""
    return _forward_ad.get("_current_level", 0) >= 0  # type: ignore[no-any-return]


def own_parameters(module: torch.nn.Module) -> dict[str, Tensor | None]:
    return vars(module).get("_parameters") or dict(module.named_parameters(recurse=False))


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def mark_as_parameter(tensor: Tensor) -> None:
    """An instance of a subclass is a Parameter by this flag alone."""
    vars(tensor)[PARAMETER_FLAG] = True


def guard_for(*tensors: Tensor) -> Callable[..., bool]:
    """A test for tensors that differ from these only in their memory, with the same tracers and transforms about.

    It must not be shown a nested tensor, on which torch's guard aborts the process.
    """
    if len(set(map(id, tensors))) < len(tensors):  # torch's guard refuses one tensor given twice.
        each = list(map(guard_for, tensors))
        return lambda *given: all(map(operator.call, each, given))
    return _guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check  # type: ignore[no-any-return]


def is_accumulating() -> bool:
    """Whether autograd's engine is storing a leaf's gradient."""
    return type(current_node()) is _accumulator


def storage_id(tensor: Tensor) -> int:
    """Tells storages apart while they live, even those that have no memory."""
    return id(tensor.untyped_storage())


def replace_truncated_normal(function: Callable[..., Tensor]) -> None:
    vars(torch.nn.init)["_no_grad_trunc_normal_"] = function


def wrap_fetching(wrap: Callable[[Any], Any]) -> None:
    """Wrap the method by which a DataLoader turns a list of indices into a batch. Without it, batches are slower."""
    if hasattr(_fetcher, "fetch"):
        _fetcher.fetch = wrap(_fetcher.fetch)


def eager_only(function: Function) -> Function:
    """Keep Dynamo out of a function and all that it calls.

    torch.compiler.disable does the same, but imports the compiler, which takes longer than importing torch.
    """
    if any(isinstance(part, _Missing) for part in (_set_strategy, _strategy, _skip)):
        return torch.compiler.disable(function)  # type: ignore[no-any-return]
    _set_strategy(function.__code__, _strategy(_skip, _skip))
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function
