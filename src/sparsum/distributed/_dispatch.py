"""The table of functions that take distributed arrays."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from sparsum._tensor.dispatch import Table

Function = Callable[..., Any]
Handler = TypeVar("Handler", bound=Function)

HANDLERS = Table()


def handles(*targets: Any) -> Callable[[Handler], Handler]:
    """Register a handler, which gets the function that was called and then its arguments."""
    return HANDLERS.register(*targets)


def unsupported(function: Any, case: str = "on a distributed array") -> NotImplementedError:
    name = function if isinstance(function, str) else torch.overrides.resolve_name(function) or function.__name__
    return NotImplementedError(
        f"{name} is not supported {case}: call gather() first, if the whole fits on a rank, or work on larray"
    )
