"""A matrix from triplets that any rank may hold, as finite elements give them."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from sparsum._ops.common import checks
from sparsum._ops.create.construct import checked_coords
from sparsum._pattern import plain
from sparsum._pattern.pattern import outside_transforms
from sparsum._tensor import eager_only
from sparsum.distributed._array import Distributed, arrays_in, in_lineage
from sparsum.distributed._comm import numbers_of_all, on_all_ranks, require_same
from sparsum.distributed._construct import array, new_lineage
from sparsum.distributed._devices import check_gpus
from sparsum.distributed._exchange import as_communicator
from sparsum.distributed._partition import Partition
from sparsum.distributed._redistribute import Summation
from sparsum.distributed._structure import agree_on_structure
from sparsum.distributed._types import DCSR_matrix, DNDarray


class Assembler:
    """Plans once how each rank's triplets are summed onto the ranks that own their rows. All ranks must call this.

    All its results share one pattern, and so the plans that products have made for it.

    Args:
        indices: This rank's positions, with global numbers, in any order and with repeats: a 2 x terms array, or a
            pair of vectors, which may be DNDarrays.
        size: The shape of the whole matrix, whose rows are split as by `split=0`.
        comm: An mpi4py `Comm` or a `ProcessGroup`. By default that of the indices, or else `MPI_WORLD`.
    """

    @eager_only
    def __init__(self, indices: Any, size: Sequence[int], *, comm: Any = None) -> None:
        split = list(arrays_in(indices[:2])) if isinstance(indices, tuple | list) else []
        self._comm = comm = as_communicator(split[0].comm if split and comm is None else comm)
        if split:
            if not all(isinstance(x, DNDarray) and x.split == 0 and x.comm is comm for x in indices):
                raise ValueError("if one index vector is distributed, both must be DNDarrays that are split on comm")
            if len(lengths := {len(x) for x in indices}) > 1:
                raise ValueError(f"the index vectors must have one length, but have the lengths {sorted(lengths)}")
            indices = [x._moved_to(split[0]._partition)._block for x in indices]

        def checked() -> tuple[Tensor, tuple[int, ...]]:
            coords, shape = checked_coords(indices, checks.checked_shape(size))
            checks.check_format("csr", shape)
            return plain(coords), checks.checked_extents(coords, shape, "indices[{}]")

        self._serial = comm._exchanges
        with new_lineage(comm):
            coords, shape = on_all_ranks(comm, checked)
            require_same(comm, {"the size": str(shape), "the kind of device": coords.device.type})
            check_gpus(comm, coords.device)
            self._rows = Partition.even(comm, shape[0])
            self._terms = Partition.of_lengths(comm, *numbers_of_all(comm, coords.shape[1]))
            self._summation = outside_transforms(lambda: Summation(coords, shape, self._rows))
            self._structure = agree_on_structure(self._summation.after.pattern, self._rows)

    @eager_only
    def __call__(self, values: Any) -> DCSR_matrix:
        """The matrix that sums all ranks' values at each position, differentiable in them. All ranks must call this.

        Args:
            values: This rank's vector, with a value for each of its positions, as `is_split=` takes it. Or a DNDarray
                of all ranks' values, in the order of the ranks.
        """
        if not isinstance(values, Distributed):
            values = array(values, is_split=0, comm=self._comm)
            for rank, (given, wanted) in enumerate(zip(values._partition.lengths, self._terms.lengths, strict=True)):
                if given != wanted and values.ndim == 1:
                    raise ValueError(f"on rank {rank}: there are {wanted} indices, but {given} values")
        if not isinstance(values, DNDarray) or values._partition.comm is not self._comm:
            raise TypeError("values must be this rank's own vector, or a DNDarray that is split on the same comm")
        if values.shape != (self._terms.extent,):
            raise ValueError(
                f"there are {self._terms.extent} indices on all ranks together, so the values need the shape "
                f"({self._terms.extent},), not {tuple(values.shape)}"
            )
        if values.device != (device := self._summation.after.pattern.device):
            raise ValueError(f"the indices were on {device}, but the values are on {values.device}: move the values")

        def assemble(values: DNDarray, _: int) -> DCSR_matrix:
            return DCSR_matrix(self._summation(values._on(self._terms)), self._rows, self._structure)

        return in_lineage(self._comm, "assemble", assemble, (values, self._serial), {})  # type: ignore[no-any-return]
