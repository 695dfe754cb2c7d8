"""What sparsum knows of transformers. A model that holds one of its classes has imported it already."""

import sys
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sparsum.nn import _pruning
from sparsum.nn._converted import PATTERN_KEYS


def conv1d_class() -> type | None:
    return getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)


def _pretrained_in(model: nn.Module) -> list[Any]:
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    return [module for module in model.modules() if isinstance(module, base)]


def tied_parameters(model: nn.Module) -> set[int]:
    """The ids of those that `tie_weights` would look up by name, and not find in a converted layer."""
    tied = set()
    for pretrained in _pretrained_in(model):
        counts = Counter(id(parameter) for _, parameter in pretrained.named_parameters(remove_duplicate=False))
        tied |= {key for key, count in counts.items() if count > 1}
    return tied


def prepare_for_saving(model: nn.Module, converted: type) -> None:
    for pretrained in _pretrained_in(model):
        modules = list(pretrained.modules())
        if any(isinstance(module, converted) or _pruning.masks_of(module) for module in modules):
            # Or save_pretrained would rename, split and join weights as an older layout had them, as if dense.
            pretrained._weight_conversions = []
            for module in modules:
                _pruning.save_products_too(module)


def build(model_class: Any, folder: Path, state: dict[str, Tensor]) -> nn.Module:
    """The dense model that `folder` describes, for `state` to be loaded into. Its sparse weights take no memory."""
    import transformers

    is_auto = not issubclass(model_class, transformers.PreTrainedModel)
    config = (transformers.AutoConfig if is_auto else model_class.config_class).from_pretrained(folder)
    with torch.device("meta"):
        outline = model_class.from_config(config) if is_auto else model_class(config)
    weights = {}
    for key, expected in outline.state_dict().items():
        if key.endswith("weight") and key.removesuffix("weight") + PATTERN_KEYS[0] in state:
            weights[key] = torch.zeros((), dtype=config.dtype).expand(expected.shape)
        elif key + "_orig" in state:
            weights[key] = state[key + "_orig"]
        elif key in state and key + "_mask" not in state:
            weights[key] = state[key]
    model = type(outline).from_pretrained(None, config=outline.config, state_dict=weights)
    if (folder / transformers.utils.GENERATION_CONFIG_NAME).exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    return model  # type: ignore[no-any-return]
