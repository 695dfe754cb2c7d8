"""What torch.nn.utils.prune leaves in a module: `name_orig` and `name_mask`, in place of the parameter `name`.

Pickled models name the hooks here, so this file cannot move.
"""

from typing import Any

from torch import Tensor, nn

from sparsum._torch import own_parameters

_HAS_HOOKS = "_sparsum_saves_products"


def masks_of(module: nn.Module) -> dict[str, Tensor]:
    """By the name of the pruned parameter."""
    masks = {key.removesuffix("_mask"): mask for key, mask in module.named_buffers(recurse=False)}
    return {name: mask for name, mask in masks.items() if name + "_orig" in own_parameters(module)}


def parameter_behind(module: nn.Module, name: str) -> Tensor | None:
    parameters = own_parameters(module)
    return parameters.get(name, parameters.get(name + "_orig"))


def update_products(module: nn.Module) -> None:
    """Pruning does so only when the module is called, which one like MultiheadAttention's `out_proj` never is."""
    for name, mask in masks_of(module).items():
        setattr(module, name, getattr(module, name + "_orig") * mask)


def save_products_too(module: nn.Module) -> None:
    """Save a pruned parameter under its own name as well, or `from_pretrained` would draw it at random."""
    if masks_of(module) and _HAS_HOOKS not in vars(module):
        vars(module)[_HAS_HOOKS] = True
        module.register_state_dict_post_hook(_add_products)
        module.register_load_state_dict_pre_hook(_drop_products)


def _add_products(module: nn.Module, state: dict[str, Tensor], prefix: str, metadata: Any) -> None:
    for name, mask in masks_of(module).items():
        state[prefix + name] = state[f"{prefix}{name}_orig"].detach() * mask


def _drop_products(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    for name in masks_of(module):
        state.pop(prefix + name, None)
