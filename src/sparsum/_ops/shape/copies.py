"""The `*_copy` twins of the view functions, whose results share nothing and may be written to."""

import functools
from typing import Any

import torch
from torch import Tensor

from sparsum._tensor import implements

VIEWS = "view expand squeeze unsqueeze permute transpose t split split_with_sizes unbind"


def _copied(name: str, /, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    result = getattr(input, name)(*args, **kwargs)
    return result.clone() if isinstance(result, Tensor) else tuple(piece.clone() for piece in result)


for _name in VIEWS.split():
    implements(f"{_name}_copy")(functools.partial(_copied, _name))
implements(torch.alias_copy)(lambda input: input.clone())
