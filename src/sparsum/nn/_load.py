"""Loading a sparsified model from safetensors files."""

import json
import os
from collections import defaultdict
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import prune

from sparsum._torch import own_parameters
from sparsum.nn import _hugging_face, _pruning
from sparsum.nn._converted import PATTERN_KEYS
from sparsum.nn._sparsify import check_model, convert, convertible_layers, prepare_for_saving


def load(model: nn.Module | type, path: str | os.PathLike[str]) -> Any:
    """Load what a sparsified model saved, and return the model. The layers that were sparse become sparse.

    A weight that is missing, left over or damaged raises. It needs the safetensors package.

    Args:
        model: A module of the saved architecture, dense or sparsified, which is loaded in place. For a folder it may
            be a Hugging Face class, such as `AutoModelForCausalLM`, which is built in evaluation mode.
        path: A safetensors file, or a folder that `save_pretrained` wrote.
    """
    path = Path(path)
    state = _read(path)
    if isinstance(model, type):
        if not hasattr(model, "from_pretrained") or not path.is_dir():
            raise TypeError("only a Hugging Face class can be built, from a save_pretrained folder: pass a module")
        model = _hugging_face.build(model, path, state)
    check_model(model)
    if any(parameter.is_meta for parameter in model.parameters()):
        raise ValueError("a model on the meta device has no memory to load into: call to_empty first")
    _match_layers(model, state)
    _restore_tied(model, state)
    model.load_state_dict(state)
    for module in model.modules():
        _pruning.update_products(module)
    return model


def _read(path: Path) -> dict[str, Tensor]:
    from safetensors.torch import load_file

    files, index = [path], path / "model.safetensors.index.json"
    if path.is_dir():
        files = [path / "model.safetensors"]
        if index.exists():
            shards = [path / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
            # Saving over a folder removes old shards, but leaves an old index or an old single file.
            files = shards if all(shard.exists() for shard in shards) or not files[0].exists() else files
    return {key: tensor for file in files for key, tensor in load_file(file).items()}


def _match_layers(model: nn.Module, state: dict[str, Tensor]) -> None:
    """Convert the layers that were saved sparse, and prune those that were saved with a mask."""
    sparse = set()
    for path, module in model.named_modules(remove_duplicate=False):
        prefix = path and path + "."
        if prefix + PATTERN_KEYS[0] in state:
            sparse.add(module)
        for name in list(own_parameters(module)):
            if f"{prefix}{name}_mask" in state and not hasattr(module, name + "_mask"):
                prune.identity(module, name)
        for name in _pruning.masks_of(module):
            if f"{prefix}{name}_mask" in state:
                state.pop(prefix + name, None)  # The product, which only `from_pretrained` needs.
    for _, layers in convertible_layers(model):
        if not sparse.isdisjoint(layers):
            convert(layers, None)
    prepare_for_saving(model)


def _restore_tied(model: nn.Module, state: dict[str, Tensor]) -> None:
    """A safetensors file holds a shared tensor under only one of its names."""
    names, own = defaultdict(list), model.state_dict(keep_vars=True)
    for key, tensor in own.items():
        names[id(tensor)].append(key)
    for keys in names.values():
        if saved := [state[key] for key in keys if key in state]:
            state.update({key: saved[0] for key in keys if key not in state})
