"""A second device for machines with no GPU: `pytest --device standin`.

It computes with torch's CPU kernels on host memory, and is as strict as CUDA where the CPU is lenient. It shows
where tensors are placed. It says nothing of CUDA's own kernels, streams or speed. It has no allocator, so
copying or saving a storage crashes it.
"""

import functools
import re
import sys

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from sparsum._kernels import arrays

NAME = "standin"
aten = torch.ops.aten
CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
TAKE_HOST_INDICES = {"index", "_index_put_impl"}
FLOATS_ONLY = {"mm", "bmm", "addmm", "baddbmm", "addbmm", "addmv", "dot", "vdot"}
# On a GPU these add or multiply in an order that changes from run to run.
UNORDERED = {"index_add", "scatter_add", "cumsum", "cumprod", "put", "bincount", "index_reduce", "scatter_reduce"}
UNORDERED_BACKWARD = {"index_select", "gather", "take"}
# On a GPU a bad index in these ends the process's use of it.
INDEXED = re.compile("index|gather|scatter|take|put|embedding")


class DeviceFault(BaseException):
    """What a GPU would not survive, or not repeat. No handler of ordinary errors catches it."""


def _point_at(tensor, host):
    memory = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), tensor.device, memory.nbytes())
    storage.host = memory
    aten.set_.source_Storage_storage_offset.redispatch(
        CPU_KERNEL, tensor, storage, host.storage_offset(), host.shape, host.stride()
    )
    return tensor


def _with_flags_of(source, tensor):
    torch._C._set_conj(tensor, source.is_conj())
    torch._C._set_neg(tensor, source.is_neg())
    return tensor


def _on_device(host):
    if host.layout != torch.strided:
        raise NotImplementedError("the stand-in has none of torch's sparse layouts")
    if host._is_zerotensor():
        host = torch.zeros(host.shape, dtype=host.dtype, device="cpu")
    return _with_flags_of(host, _point_at(torch._C._acc.create_empty_tensor((0,), host.dtype), host))


def _on_host(tensor):
    if tensor.device.type != NAME:
        return tensor
    host = torch.empty(0, dtype=tensor.dtype, device="cpu")
    host.set_(tensor.untyped_storage().host, tensor.storage_offset(), tensor.shape, tensor.stride())
    return _with_flags_of(tensor, host)


def _caller():
    frame = sys._getframe()
    while frame.f_back and frame.f_globals["__name__"].partition(".")[0] in ("torch", __name__):
        frame = frame.f_back
    return frame.f_globals["__name__"]


def _check_as_cuda_would(name, args, tensors):
    placed = args[:1] + args[2:3] if name in TAKE_HOST_INDICES else tensors
    # A scalar on the host may stand beside any tensor, but cannot be indexed from the device.
    on_host = [x for x in placed if x.device.type != NAME and (x.dim() or (name in TAKE_HOST_INDICES and x is args[0]))]
    if name != "copy" and on_host:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} found {NAME}:0 and cpu")
    is_inexact = any(x.is_floating_point() or x.is_complex() for x in tensors)
    if name in FLOATS_ONLY and not is_inexact and _caller().startswith("sparsum"):
        raise NotImplementedError(f"{name} is not implemented for {tensors[0].dtype} on a GPU")
    if name == "scatter_reduce" and tensors[0].dtype == torch.bool:
        raise NotImplementedError("scatter_reduce is not implemented for bool on a GPU")
    is_exact = any(isinstance(x, str) and x in ("amax", "amin") for x in args)
    if name in UNORDERED and is_inexact and not is_exact and _caller().startswith("sparsum"):
        raise DeviceFault(f"{name} would round differently from run to run")
    is_recorded = name in UNORDERED_BACKWARD and torch.is_grad_enabled() and args[0].requires_grad
    if is_recorded and _caller().startswith("sparsum"):
        raise DeviceFault(f"the gradient of {name} would round differently from run to run")


def _run(op, *args, **kwargs):
    name = op.overloadpacket.__name__.rstrip("_")
    with torch._C.DisableTorchFunction(), torch._C._AutoDispatchBelowADInplaceOrView():
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        _check_as_cuda_would(name, args, tensors)
        hosts = {id(x): _on_host(x) for x in tensors}
        args, kwargs = tree_map_only(torch.Tensor, lambda x: hosts[id(x)], (args, kwargs))
        # A Python number that stood for a tensor arrives as a number again, which only another overload takes.
        declared = zip(op._schema.arguments, args, strict=False)
        if any(str(argument.type) == "Tensor" and not torch.is_tensor(x) for argument, x in declared):
            op = op.overloadpacket
        try:
            result = op(*args, **(kwargs | {"device": "cpu"} if "device" in kwargs else kwargs))
        except (IndexError, RuntimeError) as error:
            is_bad_index = INDEXED.search(name) and re.search("(?<!Dimension )out of (bounds|range)", str(error))
            if is_bad_index and _caller().startswith("sparsum"):
                raise DeviceFault(f"{name}: {error}") from None
            raise
        given = {id(hosts[id(x)]): x for x in tensors}

        def returned(host):
            if (tensor := given.get(id(host))) is None:
                return _on_device(host)
            return tensor if tensor is host or tensor.shape == host.shape else _point_at(tensor, host)

        return tree_map_only(torch.Tensor, returned, result)


@functools.cache
def install():
    _setup_privateuseone_for_python_backend(NAME)
    # Its memory is the host's.
    capacity = arrays._capacity
    arrays._capacity = lambda device: capacity(arrays.CPU if device.type == NAME else device)
    library = torch.library.Library("aten", "IMPL")
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("aten::") and (has_kernel(name, "CPU") or name == "aten::copy_"):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            op = getattr(getattr(aten, packet), overload or "default")
            # Views read no elements, so the CPU's kernels serve any device.
            is_view = op.is_view or packet in ("set_", "is_set_to")
            kernel = functools.partial(op.redispatch, CPU_KERNEL) if is_view else functools.partial(_run, op)
            library.impl(op, kernel, "PrivateUse1")
    return library
