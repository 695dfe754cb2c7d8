"""Which rank holds which rows."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

from sparsum.distributed._exchange import Communicator


class Partition(NamedTuple):
    """Rank r holds the rows from offsets[r] up to offsets[r + 1]."""

    comm: Communicator
    offsets: tuple[int, ...]

    @classmethod
    def of_lengths(cls, comm: Communicator, lengths: Iterable[int]) -> "Partition":
        return cls(comm, (0, *itertools.accumulate(lengths)))

    @classmethod
    def even(cls, comm: Communicator, extent: int) -> "Partition":
        length, longer = divmod(extent, comm.size)
        return cls.of_lengths(comm, (length + (rank < longer) for rank in range(comm.size)))

    @property
    def extent(self) -> int:
        return self.offsets[-1]

    @property
    def start(self) -> int:
        return self.offsets[self.comm.rank]

    @property
    def stop(self) -> int:
        return self.offsets[self.comm.rank + 1]

    @property
    def length(self) -> int:
        return self.stop - self.start

    @property
    def lengths(self) -> list[int]:
        return [stop - start for start, stop in itertools.pairwise(self.offsets)]

    def overlaps(self, other: "Partition") -> list[int]:
        """How many of this rank's rows each rank holds under `other`."""
        start, stop = self.start, self.stop
        return [max(0, min(stop, high) - max(start, low)) for low, high in itertools.pairwise(other.offsets)]

    def window(self, first: int, length: int) -> "Partition":
        """The partition of the `length` rows from `first` on, each of which stays on its rank."""
        return Partition(self.comm, tuple(min(max(offset - first, 0), length) for offset in self.offsets))

    def for_extent(self, extent: int) -> "Partition":
        """The partition of a matrix's other axis. A square one keeps its own, so that products chain without moves."""
        return self if extent == self.extent else Partition.even(self.comm, extent)
