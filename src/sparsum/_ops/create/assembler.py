"""Tensors from one list of positions and ever new values."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from sparsum._autograd.assembly import Assembly
from sparsum._kernels.arrays import synchronize
from sparsum._ops.common import checks
from sparsum._ops.create.construct import checked_coords
from sparsum._pattern import plain
from sparsum._pattern.arrange import coalesce
from sparsum._pattern.pattern import outside_transforms
from sparsum._tensor import SparseTensor, eager_only, wrap


class Assembler:
    """Sorts a list of positions once, and then sums any values onto them, as finite elements need at every step.

    All its results share one pattern, and so whatever products and solvers have worked out from it.

    Args:
        indices: A rank x terms array, or a tuple of one vector a dimension, in any order and with repeats.
        size: The shape. By default the smallest that holds every position.
        format: "csr" or "csc" for a matrix, or "coo" for any rank.
    """

    @eager_only
    def __init__(self, indices: Any, size: Sequence[int] | None = None, *, format: str = "csr") -> None:
        coords, given = checked_coords(indices, size)
        coords = plain(coords)
        shape = checks.checked_extents(coords, given, "indices[{}]")
        checks.check_format(format, shape)
        self._assembly = Assembly(outside_transforms(lambda: coalesce(coords, shape, format)), coords.shape[1])
        synchronize(coords.device)

    @eager_only
    def __call__(self, values: Any) -> SparseTensor:
        """The tensor that sums the values at each position, differentiable in them.

        Args:
            values: A vector with one value for each of the positions, in their order. It is copied.
        """
        assembly, given = self._assembly, checks.as_dense(values, "values")
        terms, device = assembly.terms, assembly.pattern.device
        if given.shape != (terms,):
            remedy = ": flatten it" if given.numel() == terms else ""
            raise ValueError(
                f"there are {terms} indices, so values needs the shape ({terms},), not {tuple(given.shape)}{remedy}"
            )
        if given.device != device and isinstance(values, Tensor):
            raise ValueError(
                f"the indices were on {device}, but the values are on {given.device}: "
                "move the values, or make the Assembler from indices on their device"
            )
        return wrap(assembly.pattern, assembly(checks.on_device(given, device)))

    def __repr__(self) -> str:
        pattern, terms = self._assembly.pattern, self._assembly.terms
        return f"Assembler(format={pattern.format!r}, shape={pattern.shape}, terms={terms}, nnz={pattern.nnz})"

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy checks and sorts its positions anew: kernels trust the map, and are bound to its memory."""
        pattern = self._assembly.pattern
        indices = pattern.coords()[:, self._assembly.targets]
        return functools.partial(type(self), format=pattern.format), (indices, pattern.shape)
