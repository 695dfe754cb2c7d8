"""Converting a pruned model's linear layers.

A layer changes its class and stays the same object. So its hooks, its mode and every reference to it carry over.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import prune

from sparsum._ops.create.construct import asarray
from sparsum._ops.create.generate import zeros
from sparsum._ops.hooks.optimizers import note_replaced
from sparsum._tensor import values_at
from sparsum._torch import has_gradient_hooks, own_parameters
from sparsum.nn import _hugging_face, _pruning
from sparsum.nn._converted import ConvertedConv1D, ConvertedLinear
from sparsum.nn._linear import SparseLinear
from sparsum.nn._weight_readers import layers_read_directly

Model = TypeVar("Model", bound=nn.Module)
DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128)
# A subclass that defines no other method or property computes what its base does.
SETUP_METHODS = {"__init__", "__repr__", "__annotate_func__", "extra_repr", "reset_parameters"}


def sparsify(model: Model, *, min_sparsity: float = 0.85) -> Model:
    """Turn a pruned model's linear layers into SparseLinear layers, in place, and return the model.

    It converts nn.Linear and Hugging Face's Conv1D, and leaves dense those that it cannot serve. Make the optimiser
    afterwards. The model saves with safetensors and `save_pretrained`, and `load` reads it back.

    Args:
        model: Any module, a single layer too.
        min_sparsity: The share of a weight that must be zero, or masked by torch.nn.utils.prune, from 0 to 1.
    """
    if not 0 <= min_sparsity <= 1:
        raise ValueError(f"min_sparsity is a share of the weights, from 0 to 1, not {min_sparsity}")
    check_model(model)
    read, tied = layers_read_directly(model), _hugging_face.tied_parameters(model)
    for weight, layers in convertible_layers(model):
        if id(weight) in tied or has_gradient_hooks(weight) or not read.isdisjoint(layers):
            continue
        kept = _kept(weight, layers)
        # Rounded as torch.nn.utils.prune rounds its amount.
        if kept is not None and kept.numel() - int(kept.count_nonzero()) >= round(min_sparsity * kept.numel()):
            convert(layers, kept)
    prepare_for_saving(model)
    return model


def check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    if any(isinstance(module, nn.parallel.DistributedDataParallel) for module in model.modules()):
        raise ValueError("DistributedDataParallel would keep the dense weights: convert the model, then wrap it")


def prepare_for_saving(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is SparseLinear:
            module.__class__ = ConvertedLinear
            if module._mask.format != "csr":
                module.set_weight(module.weight)
    _hugging_face.prepare_for_saving(model, ConvertedLinear)


def _converted_class(layer: nn.Module) -> type[ConvertedLinear] | None:
    """None for any layer that is or holds more than a weight and a bias, such as a parametrized one."""
    bases: dict[type | None, type[ConvertedLinear]]
    bases = {nn.Linear: ConvertedLinear, _hugging_face.conv1d_class(): ConvertedConv1D}
    base = next((base for base in type(layer).__mro__ if base in bases), None)
    if base is None or "forward" in vars(layer) or hasattr(layer, "values") or any(True for _ in layer.children()):
        return None
    added = (item for cls in type(layer).__mro__ if cls not in base.__mro__ for item in vars(cls).items())
    if any(hasattr(member, "__get__") and name not in SETUP_METHODS for name, member in added):
        return None
    pruned = _pruning.masks_of(layer)
    held = {*own_parameters(layer), *dict(layer.named_buffers(recurse=False))}
    if not held <= {"weight", "bias", *(name + suffix for name in pruned for suffix in ("_orig", "_mask"))}:
        return None
    weight = _pruning.parameter_behind(layer, "weight")
    if type(weight) is not nn.Parameter or not _has_memory(weight) or weight.dim() != 2 or weight.dtype not in DTYPES:
        return None
    return bases[base]


def _has_memory(tensor: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested
    return is_plain and not tensor.is_meta and tensor.numel() > 0


def _overlap(a: Tensor, b: Tensor) -> bool:
    def end(tensor: Tensor) -> int:
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        return tensor.data_ptr() + (last + 1) * tensor.element_size()

    return a.device == b.device and a.data_ptr() < end(b) and b.data_ptr() < end(a)


def convertible_layers(model: nn.Module) -> Iterator[tuple[Tensor, list[nn.Module]]]:
    """Each weight with the layers that share it, if they are of one kind and nothing else holds its memory."""
    holders: dict[int, list[tuple[nn.Module, str, Tensor]]] = defaultdict(list)
    for module in model.modules():
        for name, tensor in (own_parameters(module) | dict(module.named_buffers(recurse=False)) | vars(module)).items():
            if isinstance(tensor, Tensor) and _has_memory(tensor):
                holders[tensor.untyped_storage().data_ptr()].append((module, name, tensor))
    while holders:  # Popped, so that each dense weight is freed as it is converted.
        _, held = holders.popitem()
        weights = {id(tensor): tensor for _, name, tensor in held if name in ("weight", "weight_orig")}
        for weight in weights.values():
            sharers = [holder for holder in held if _overlap(holder[2], weight)]
            layers = [module for module, _, _ in sharers]
            classes = set(map(_converted_class, layers))
            if len(classes) == 1 and None not in classes:
                own = (_pruning.parameter_behind(layer, "weight") for layer in layers)
                if all(tensor is weight for tensor in own) and len(set(layers)) == len(layers):
                    yield weight, layers


def _kept(weight: Tensor, layers: Iterable[nn.Module]) -> Tensor | None:
    """Where the weight has entries, or None if the layers' masks differ or do more than choose."""
    first, *others = (_pruning.masks_of(layer).get("weight") for layer in layers)
    if first is None:
        return weight != 0 if all(mask is None for mask in others) else None
    kept = first != 0
    return kept if all(mask is not None and bool((mask == kept).all()) for mask in (first, *others)) else None


def convert(layers: list[Any], kept: Tensor | None) -> None:
    """Make tied layers sparse, with the entries in `kept`, or with none."""
    new_class = _converted_class(layers[0])
    weight = _pruning.parameter_behind(layers[0], "weight")
    assert new_class is not None
    assert weight is not None
    upright = new_class._upright
    if kept is None:
        mask = zeros(upright(weight).shape, dtype=torch.bool, device=weight.device).tocsr()
    else:
        mask = asarray(upright(kept), format="csr")
    values = nn.Parameter(values_at(upright(weight.detach()), mask._pattern), weight.requires_grad)
    if weight.grad is not None:
        values.grad = values_at(upright(weight.grad), mask._pattern)
    for layer in layers:
        if "weight" in _pruning.masks_of(layer):
            prune.remove(layer, "weight")
        del layer.weight
        layer.__class__ = new_class
        layer.out_features, layer.in_features = mask.shape
        layer.values, layer._resized, layer._tied = values, False, [other for other in layers if other is not layer]
        layer._hold(mask._pattern)
        # Optimisers' checkpoints know parameters by position, so the bias comes last however the layer was pruned.
        for name, parameter in list(own_parameters(layer).items()):
            if name != "values":
                delattr(layer, name)
                layer.register_parameter(name, parameter)
    note_replaced(weight, layers[0], "values")
