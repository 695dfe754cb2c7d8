"""The entries that `print` shows below a tensor's summary."""

from torch import Tensor

from sparsum._autograd.primitive import is_traced
from sparsum._pattern import Pattern
from sparsum._pattern.pattern import outside_transforms
from sparsum._torch import is_wrapped

# About a screenful. A larger tensor prints its summary alone, and so never waits for its device.
MOST_PRINTED_ENTRIES = 32


def entry_lines(pattern: Pattern, values: Tensor) -> list[str]:
    """A position and a value for each entry, in stored order, if they are few and can be read."""
    if pattern.store.traced or is_traced(values) or is_wrapped(values) or values.is_meta:
        return []
    if pattern.nnz > MOST_PRINTED_ENTRIES:
        return []
    coords, numbers = outside_transforms(
        lambda: (pattern.coords().T.tolist(), values.detach().resolve_conj().resolve_neg().tolist())
    )
    positions = [str(tuple(position)) for position in coords]
    texts = [str(number) if isinstance(number, int) else f"{number:.6g}" for number in numbers]
    left, right = (max(map(len, column), default=0) for column in (positions, texts))
    return [f"  {position:<{left}}  {text:>{right}}" for position, text in zip(positions, texts, strict=True)]
