"""The pattern, its views by rows and by columns, and its cache."""

import itertools
import math
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from sparsum._kernels import arrays, backend_for
from sparsum._kernels.backend import Analysis, Backend, Compressed
from sparsum._kernels.streams import keep_for_gpu
from sparsum._torch import (
    is_batched,
    is_wrapped,
    storage_id,
    transforms_active,
    unfunctional,
    unwrapped,
    without_transforms,
)

Built = TypeVar("Built")
Shape = tuple[int, ...]

FORMATS = ("coo", "csr", "csc")
_TRANSPOSED = {"csr": "csc", "csc": "csr"}
# What a pattern caches, in index arrays as long as its entries and its lines. A transpose takes two, and a training
# step three to five.
MOST_CACHED_ARRAYS = 6
# Any pattern may cache this much.
CACHE_ALLOWANCE_BYTES = 1 << 20
# For each kernel on a pattern. A model has a few widths, but batches of every size would add one each.
MOST_BINDINGS = 8
# Enough for every equation of a large model.
MOST_BOUND_KEYS = 64
# A dimension is mostly empty when it is this many times the entries: a table over it would dwarf them.
MOSTLY_EMPTY = 8
# A table this short costs nothing worth avoiding.
SHORT_TABLE = 1 << 16


def is_mostly_empty(size: int, entries: int) -> bool:
    return size > MOSTLY_EMPTY * entries + SHORT_TABLE


def plain(index: Tensor) -> Tensor:
    """An index array without the wrappers that torch.func puts on whatever is computed under it."""
    while is_wrapped(index):
        if is_batched(index):
            raise NotImplementedError("vmap cannot vary a sparse tensor's pattern: map over values, or use a loop")
        index = unwrapped(index)
    return index


def outside_transforms(build: Callable[[], Built]) -> Built:
    """Run `build` so that its arrays stay usable once inference mode or a torch.func transform has ended."""
    if transforms_active():
        with without_transforms(), torch.inference_mode(False):
            return build()
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False):
            return build()
    return build()


def nbytes_of(item: Any) -> int:
    """The bytes of the arrays in nested tuples and lists."""
    return sum(map(nbytes_of, item)) if isinstance(item, tuple | list) else getattr(item, "nbytes", 0)


class Store:
    """The index arrays and the cache, which a CSR pattern shares with its CSC transpose."""

    _serials = itertools.count()
    cached_bytes = 0
    # Whether `_stores` knows it.
    is_registered = False
    # Set while `derived` holds this store, and so answers for its cache too.
    remembered_as: Hashable = None
    on_growth: Callable[[int], None] | None = None
    # Where `derived` counts what descends from it.
    account: Any = None
    has_large_results = False
    # For `heads.matrix_under`.
    matrix: Any = None

    def __init__(self, index_arrays: tuple[Tensor, ...]) -> None:
        self.traced = type(index_arrays[0]) is not Tensor
        self.arrays = index_arrays
        for array in () if self.traced else index_arrays:
            if is_wrapped(array) or not array.is_contiguous():
                self.arrays = tuple(plain(array.contiguous()) for array in index_arrays)
        self.is_cuda = not self.traced and index_arrays[0].is_cuda
        self.cache: dict[Hashable, Any] = {}
        # The kernels that are bound to these arrays, or to those in the cache.
        self.bound: dict[Hashable, Any] = {}
        self.serial = next(self._serials)

    @property
    def nbytes(self) -> int:
        return self.arrays[0].nbytes + (self.arrays[1].nbytes if len(self.arrays) > 1 else 0)

    def bind(self, key: Hashable, entry: Any) -> None:
        """Put `entry` first among the key's few."""
        if len(self.bound) >= MOST_BOUND_KEYS:
            self.bound = {}
        self.bound[key] = entry, *self.bound.get(key, ())[: MOST_BINDINGS - 1]

    def keep(self, key: Hashable, built: Any, limit: int) -> None:
        """Cache `built`, and drop the oldest items that no longer fit in `limit` bytes."""
        self.cache[key], added = built, nbytes_of(built)
        self.cached_bytes += added
        if self.cached_bytes > limit:
            self.cached_bytes, self.bound = 0, {}
            for older, item in reversed(self.cache.copy().items()):
                if self.cached_bytes + (nbytes := nbytes_of(item)) > limit:
                    self.cache.pop(older, None)
                else:
                    self.cached_bytes += nbytes
        if self.on_growth is not None:
            self.on_growth(added)


# Compiled code hands back bare index arrays, as new objects. Their addresses lead to the store and its cache.
_stores: weakref.WeakValueDictionary[Hashable, Store] = weakref.WeakValueDictionary()


def _address(format: str, shape: Shape, index_arrays: Sequence[Tensor]) -> Hashable:
    first, last = index_arrays[0], index_arrays[-1]
    stored_shape = shape[::-1] if format == "csc" else shape
    return first.data_ptr(), last.data_ptr(), last.shape, last.dtype, last.device, stored_shape


def _memory_of(placeholder: Tensor) -> int:
    """Tracing wraps one input anew for each use, so placeholders are told apart by their storage."""
    return storage_id(unfunctional(placeholder))


class Pattern:
    """Sorted, distinct, in-range positions. Nothing here checks that, and nothing may write to the arrays.

    COO holds one array of coordinates, rank x entries. CSR holds ptr and idx, and CSC is the CSR of the transpose.
    Under torch.compile the arrays are placeholders, and reading them breaks the graph.
    """

    __slots__ = ("__weakref__", "format", "major", "nnz", "shape", "store")

    def __init__(self, format: str, shape: Sequence[int], *index_arrays: Tensor) -> None:
        self.format, self.shape = format, tuple(shape)
        # The dimension by which entries are sorted first.
        self.major = 1 if format == "csc" else 0
        self.store = Store(index_arrays)
        self.nnz = index_arrays[-1].shape[-1]

    def taken_apart(self) -> tuple[Tensor, ...]:
        """The arrays, for code that will hand them to `rejoined`."""
        store = self.store
        if not (store.traced or store.is_registered):
            _stores[_address(self.format, self.shape, store.arrays)], store.is_registered = store, True
        return store.arrays

    @classmethod
    def rejoined(cls, format: str, shape: Sequence[int], *index_arrays: Tensor) -> "Pattern":
        """The pattern of these arrays, with the cache that it had when it was taken apart."""
        pattern = cls(format, shape, *index_arrays)
        if not pattern.store.traced:
            pattern.store = _stores.setdefault(_address(format, pattern.shape, pattern.store.arrays), pattern.store)
        return pattern

    @classmethod
    def from_sorted(
        cls, coords: Tensor, shape: Sequence[int], format: str = "coo", index_dtype: torch.dtype | None = None
    ) -> "Pattern":
        """From distinct coordinates in the format's own order. `coords` may be kept, so it must not change."""
        entries = coords.shape[1]
        dtype = index_dtype or arrays.index_dtype_for(entries, *shape)
        if format == "coo":
            return cls(format, shape, coords if coords.dtype is dtype else coords.to(dtype))
        major = int(format == "csc")
        ptr = backend_for(coords, entries).compress_rows(coords[major].contiguous(), shape[major], dtype)
        return cls(format, shape, ptr, arrays.copy(coords[1 - major], dtype))

    @property
    def arrays(self) -> tuple[Tensor, ...]:
        if self.store.traced:
            raise NotImplementedError("this operation depends on where the entries are, so it cannot be compiled")
        return self.store.arrays

    @property
    def device(self) -> torch.device:
        return self.store.arrays[0].device

    @property
    def index_dtype(self) -> torch.dtype:
        return self.store.arrays[0].dtype

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def T(self) -> "Pattern":
        """The transpose of a CSR or CSC pattern. Entries keep their order."""
        transposed = object.__new__(Pattern)
        transposed.format, transposed.shape = _TRANSPOSED[self.format], self.shape[::-1]
        transposed.store, transposed.nnz, transposed.major = self.store, self.nnz, 1 - self.major
        return transposed

    def is_same(self, other: "Pattern") -> bool:
        """Whether the two are known to be one pattern, without reading either."""
        if self.format != other.format:
            return False
        if self.store.traced:
            # Dynamo guards on inputs that are one tensor, so this holds on every later run of the graph.
            pairs = zip(self.store.arrays, other.store.arrays, strict=True)
            return all(_memory_of(a) == _memory_of(b) for a, b in pairs) and self.shape == other.shape
        return self.store is other.store

    def cached(self, key: Hashable, build: Callable[[], Built]) -> Built:
        """Arrays that follow from this pattern. For whole patterns see `derived`: cached here, they would chain."""
        cache, key = self.store.cache, (self.format, key)
        built: Built | None = cache.get(key)
        if built is not None:
            if self.store.is_cuda:
                keep_for_gpu(self.store, built)
            return built
        built = outside_transforms(build)
        if self.store.traced:
            cache[key] = built
            return built
        last = self.store.arrays[-1]
        if self.store.is_cuda:
            arrays.synchronize(last.device)
        length = last.numel() + sum(self.shape)
        self.store.keep(key, built, CACHE_ALLOWANCE_BYTES + MOST_CACHED_ARRAYS * length * last.itemsize)
        return built

    def coordinate(self, dim: int) -> Tensor:
        """Each entry's index along `dim`, in stored order."""
        if self.format == "coo":
            return self.arrays[0][dim]
        if self.format == "csc":
            return self.T.coordinate(1 - dim)
        ptr, idx = self.arrays
        return idx if dim else self.cached("rows", lambda: backend_for(ptr, self.nnz).expand_rows(ptr, self.nnz))

    def coords(self, dims: Sequence[int] | None = None) -> Tensor:
        """Coordinates along `dims`, or along all, in stored order. The result may be the pattern's own array."""
        every = tuple(range(len(self.shape)))
        if self.format == "coo" and (dims is None or tuple(dims) == every):
            return self.arrays[0]
        dims = every if dims is None else dims
        coords = arrays.empty(self.arrays[0].dtype, len(dims), self.nnz, device=self.device)
        return torch.stack([self.coordinate(dim) for dim in dims], out=coords) if dims else coords

    def keys(self, dims: Sequence[int] | None = None) -> Tensor:
        """Each entry's offset in a row-major array over `dims`, or over all, in stored order."""
        if dims is not None and len(dims) == 1:
            return self.coordinate(dims[0])
        coords, sizes = self.coords(dims), self.shape if dims is None else [self.shape[dim] for dim in dims]
        return backend_for(coords, self.nnz).linearize(coords, sizes)

    def offsets(self, dims: Shape) -> Tensor:
        """The keys over `dims`, kept for the next call."""
        return self.keys(dims) if len(dims) == 1 else self.cached(("keys", dims), lambda: self.keys(dims))

    def grouped(self, dims: Shape) -> tuple[Tensor, Tensor | None]:
        """Pointers to the entries at each position along `dims`, and their order."""
        if len(self.shape) == 2 and len(dims) == 1:
            ptr, _, order = self.compressed(dims[0])
            return ptr, order

        def build() -> tuple[Tensor, Tensor | None]:
            backend, size = backend_for(self.arrays[0], self.nnz), math.prod(self.shape[dim] for dim in dims)
            keys, order = backend.sort_keys(self.offsets(dims).long())
            return backend.compress_rows(keys, size, self.index_dtype), order

        return self.cached(("grouped", dims), build)

    def compressed(self, dim: int) -> Compressed:
        """A matrix's entries by rows (0) or by columns (1)."""
        if dim == self.major and self.format != "coo":
            ptr, idx = self.arrays
            return Compressed(ptr, idx, None)
        if self.format == "csc":
            return self.T.compressed(1 - dim)
        return self.cached(("compressed", dim), lambda: self._compress(dim))

    @property
    def lines(self) -> tuple[Tensor, ...]:
        """ptr and idx of a matrix's major lines, whose entries are in stored order."""
        return self.arrays if self.format != "coo" else self.compressed(0)[:2]

    def analysed(self, dim: int, backend: Backend) -> Analysis:
        """What a back end keeps of a matrix's rows (0) or columns (1)."""
        if self.format == "csc":
            return self.T.analysed(1 - dim, backend)
        return self.cached((dim, id(backend)), lambda: backend.analyse(self.compressed(dim), self.shape[1 - dim]))

    def _compress(self, dim: int) -> Compressed:
        backend, dtype = backend_for(self.arrays[0], self.nnz), self.index_dtype
        if dim == 0:
            return Compressed(backend.compress_rows(self.coordinate(0), self.shape[0], dtype), self.coordinate(1), None)
        if self.format == "coo" and is_mostly_empty(self.shape[0], self.nnz):
            columns, order = backend.sort_keys(self.coordinate(1).long())
            rows = self.coordinate(0) if order is None else backend.gather(self.coordinate(0), order)
            return Compressed(backend.compress_rows(columns, self.shape[1], dtype), rows, order)
        return Compressed(*backend.transpose(*self.compressed(0)[:2], self.shape[1]))

    def to(self, device: torch.device, index_dtype: torch.dtype | None = None, non_blocking: bool = False) -> "Pattern":
        if device == self.device and index_dtype in (None, self.index_dtype):
            return self
        # Indices on their way to the host could be read by a kernel before they arrive.
        non_blocking = non_blocking and device.type != "cpu"
        return Pattern(self.format, self.shape, *(a.to(device, index_dtype, non_blocking) for a in self.arrays))
