"""Summing values onto entries along a map that was sorted once, and the adjoint of that."""

import functools
from collections.abc import Hashable

import torch
from torch import Tensor, get_num_threads

from sparsum._autograd.moves import gather
from sparsum._autograd.primitive import Options, Primitive
from sparsum._kernels import backend_for
from sparsum._kernels.arrays import synchronize
from sparsum._kernels.backend import Bound
from sparsum._kernels.streams import keep_for_gpu
from sparsum._pattern.arrange import Coalesced
from sparsum._pattern.pattern import outside_transforms


class Assembly:
    """Where each of a number of terms falls on a pattern, and the kernels that are bound to that."""

    def __init__(self, coalesced: Coalesced, terms: int) -> None:
        (self.pattern, self.order, self.runs), self.terms = coalesced, terms
        self._bound: dict[Hashable, Bound] = {}

    def __call__(self, values: Tensor) -> Tensor:
        """The entries' values, in memory of their own."""
        if self.pattern.store.is_cuda:
            keep_for_gpu(self.pattern.store, (self.order, self.runs))
        if self.runs is not None:
            return _ASSEMBLE(self, (), values)
        return values.clone() if self.order is None else gather(values, self.order, distinct=True)

    @functools.cached_property
    def targets(self) -> Tensor:
        """The entry that each term falls on."""

        def find() -> Tensor:
            runs = torch.arange(self.terms + 1, device=self.pattern.device) if self.runs is None else self.runs
            backend = backend_for(runs, self.terms)
            by_run = backend.expand_rows(runs, self.terms)
            found = by_run if self.order is None else backend.scatter(by_run, self.order, self.terms)
            synchronize(found.device)
            return found

        return outside_transforms(find)

    def sum(self, values: Tensor) -> Tensor:
        assert self.runs is not None
        backend = backend_for(values, self.terms)
        if (run := self._bound.get(key := (type(backend), values.dtype, get_num_threads()))) is None:
            run = self._bound[key] = backend.bind_sum_runs(values, self.order, self.runs)
        return run(values)


def _assemble(assembly: Assembly, options: Options, values: Tensor) -> Tensor:
    return assembly.sum(values)


_ASSEMBLE = Primitive(_assemble, [lambda assembly, _, sums: gather(sums, assembly.targets)])
