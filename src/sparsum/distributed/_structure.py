"""What the ranks know together about a matrix's pattern: their entry counts, and the plans made for it."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from sparsum._pattern import Pattern
from sparsum._pattern.pattern import outside_transforms
from sparsum.distributed._comm import numbers_of_all
from sparsum.distributed._partition import Partition

Plan = TypeVar("Plan")

# A training step needs one for each partition and each sparse operand that the matrix meets.
MOST_PLANS = 6


class Structure:
    """Making a plan is collective, so a rank that dropped one alone would wait for ever. Hence plans live here, where
    all ranks add and drop them in step, and not in the caches of the local patterns, whose histories differ.
    """

    def __init__(self, block: Pattern, counts: list[int], serial: int) -> None:
        self.counts, self.serial = counts, serial
        self._store_serial = block.store.serial
        self._plans: dict[Hashable, Any] = {}

    def describes(self, block: Pattern) -> bool:
        return block.store.serial == self._store_serial

    def plan(self, key: Hashable, build: Callable[[], Plan]) -> Plan:
        plan: Plan = self._plans.pop(key) if key in self._plans else outside_transforms(build)
        self._plans[key] = plan
        for oldest in list(self._plans)[:-MOST_PLANS]:
            del self._plans[oldest]
        return plan


def agree_on_structure(block: Pattern, partition: Partition) -> Structure:
    """Exchange the entry counts of the ranks' blocks. If all have met with these blocks before, plans carry over."""
    rows = block.T if block.format == "csc" else block
    last: list[Structure] = rows.cached(("structure", partition), list)
    counts, serials = numbers_of_all(partition.comm, block.nnz, last[0].serial if last else -1)
    serial = next(partition.comm._serials)
    if min(serials) < 0 or len(set(serials)) > 1:
        last[:] = [Structure(block, counts, serial)]
    return last[0]
