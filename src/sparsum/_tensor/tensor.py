"""SparseTensor: a pattern, its values and a fill, behind the interface of a dense tensor."""

import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from sparsum._pattern import Pattern
from sparsum._tensor.dispatch import FUNCTIONS, METADATA, OPERATORS, unsupported
from sparsum._tensor.fill import zero_of
from sparsum._tensor.operators import arithmetic, binary, unary
from sparsum._tensor.printing import entry_lines
from sparsum._torch import eager_only, is_wrapped, make_wrapper, on_the_wrapper, storage_id, with_torch_function

if TYPE_CHECKING:
    import scipy.sparse

# Marks the handler that writes a result to `out=`.
WRITE_OUT = object()
# torch accepts these spellings in every function.
NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}


@dataclass(slots=True, weakref_slot=True, eq=False)
class Contents:
    """What aliases share, so that each sees every write, a new fill or pattern too."""

    pattern: Pattern
    values: Tensor
    fill: complex
    # True after `share_memory_`: other processes see the values, but would see no new pattern or fill.
    shared: bool = field(default=False, kw_only=True)
    # False for a copy that dense torch would have returned as a view: a write to it would be lost.
    writable: bool = True
    # True where a layer lends its values: a new pattern or fill would not reach the layer.
    lent: bool = False
    # What `detach()` shares while a torch.func transform or a tangent rides on the values. It follows every write.
    detached: "Contents | None" = None

    def without_transform(self) -> "Contents":
        if self.detached is None:
            self.detached = Contents(self.pattern, self.values.detach(), self.fill, writable=False)
        return self.detached

    def check_pattern_can_change(self) -> None:
        if self.lent:
            raise RuntimeError("this write would not reach the layer that owns the weight: call its set_weight(W)")


# Compiled code takes tensors apart and hands back bare arrays. An alias finds its contents again here.
_taken_apart: weakref.WeakValueDictionary[Hashable, Contents] = weakref.WeakValueDictionary()


def _address(contents: Contents) -> Hashable:
    values, store = contents.values, contents.pattern.store
    if store.traced or type(values) is not Tensor or is_wrapped(values):
        return None
    memory = storage_id(values), values.storage_offset(), values.stride(), values.dtype
    return store.serial, *memory, values.is_conj(), values.is_neg(), str(contents.fill), contents.writable


def _rejoined(contents: Contents) -> Contents:
    """The contents that are already known to hold these arrays, or else these."""
    if (address := _address(contents)) is None:
        return contents
    known = _taken_apart.get(address)
    if known is None or _address(known) != address:
        known = _taken_apart[address] = contents
    return known


def crossed_compiled_code(tensor: "SparseTensor") -> bool:
    return bool(_taken_apart) and _address(tensor._contents) in _taken_apart


class SparseTensor(Tensor):
    """A sparse tensor in COO (any rank), CSR or CSC format that behaves like its dense equal.

    `SparseTensor(tensor)` copies anything that `sparsum.asarray` takes into the format named by `layout`.
    """

    # The methods that it inherits arrive in `__torch_function__`. `sparsum._ops` lists the files of their handlers.

    _contents: Contents
    # Whether this alias sees the contents transposed.
    _flipped = False
    # For the result of a differentiated operation: the values that its history describes, and their version.
    _recorded: tuple[Tensor, int | None] | None = None
    # For a transpose that shares its contents: the tensor that it came from.
    _origin: "SparseTensor | None" = None
    # Whether a history that a write through `values()` gives the shared values stops at this alias.
    _is_detached = False
    # The node that last took this leaf's values, which knows the way to its gradient.
    _bridge: Callable[[], Any] | None = None

    @staticmethod
    @eager_only
    def __new__(
        cls: type["SparseTensor"],
        tensor: Any,
        *,
        layout: str = "coo",
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        requires_grad: bool = False,
    ) -> "SparseTensor":
        return FUNCTIONS["construct"](tensor, layout, dtype, device, requires_grad)  # type: ignore[no-any-return]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    @staticmethod
    def _holding(contents: Contents, flipped: bool = False, strides: Sequence[int] | None = None) -> "SparseTensor":
        shape, values = contents.pattern.shape, contents.values
        # The wrapper's nominal storage is counted in bytes, which overflow before elements do.
        tensor: SparseTensor = make_wrapper(
            SparseTensor,
            shape[::-1] if flipped else shape,
            strides,
            None,
            None,
            values.dtype,
            torch.strided,
            values.device,
            storage_size=0,
        )
        tensor._contents = contents
        if flipped:
            tensor._flipped = True
        return tensor

    @property
    def _pattern(self) -> Pattern:
        return self._contents.pattern.T if self._flipped else self._contents.pattern

    @property
    def _stored(self) -> Tensor:
        """The values, for reading where no derivative passes. Otherwise see `values_of`."""
        return self._contents.values

    @property
    def format(self) -> str:
        """The storage format: "coo", "csr" or "csc"."""
        return self._pattern.format

    @property
    def nnz(self) -> int:
        """The number of stored entries, stored zeros included."""
        return self._contents.pattern.nnz

    @property
    def density(self) -> float:
        """The share of the elements that are stored."""
        return self.nnz / max(1, self._contents.pattern.numel)

    @property
    def fill_value(self) -> Any:
        """The value of every unstored position, as a Python number."""
        return self._contents.fill

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """The bytes of the values and indices that are really stored."""
        contents = self._contents
        return contents.values.nbytes + contents.pattern.store.nbytes

    @property
    @eager_only
    def T(self) -> "SparseTensor":  # type: ignore[override]
        """The dimensions reversed. That of a CSR or CSC matrix shares its values."""
        return FUNCTIONS["reverse_dims"](self)  # type: ignore[no-any-return]

    @eager_only
    def values(self) -> Tensor:
        """The stored values, in the format's order. They are shared, so a write to them reaches this tensor."""
        return FUNCTIONS[Tensor.values](self)  # type: ignore[no-any-return]

    @eager_only
    def with_values(self, v: Tensor, *, fill_value: complex = 0) -> "SparseTensor":
        """A tensor on this pattern that shares the values `v`, given in the order of `values()`."""
        return FUNCTIONS["with_values"](self, v, fill_value)  # type: ignore[no-any-return]

    @eager_only
    def eliminate_zeros(self) -> "SparseTensor":
        """A new tensor without the entries that equal the fill."""
        return FUNCTIONS["eliminate_zeros"](self)  # type: ignore[no-any-return]

    @eager_only
    def keep(self, mask: Any) -> "SparseTensor":
        """A new tensor with only the entries at which `mask` is true, and differentiable in those.

        Args:
            mask: A bool tensor, dense or sparse, that broadcasts to this shape. It is read only at the entries.
        """
        return FUNCTIONS["keep"](self, mask)  # type: ignore[no-any-return]

    @eager_only
    def keep_topk(self, k: int, dim: int = -1, *, largest: bool = True) -> "SparseTensor":
        """A new tensor with only the best stored entries of each line. NaN is largest, and ties go to the lower index.

        Args:
            k: The most entries that a line keeps.
            dim: The dimension along which the lines run. The last gives a matrix's rows.
            largest: Whether to keep the largest values, or the smallest.
        """
        return FUNCTIONS["keep_topk"](self, k, dim, largest)  # type: ignore[no-any-return]

    @eager_only
    def keep_random(
        self, k: int, dim: int = -1, *, weighted: bool = False, generator: torch.Generator | None = None
    ) -> "SparseTensor":
        """A new tensor with only some stored entries of each line, drawn without replacement.

        Args:
            k: The most entries that a line keeps.
            dim: The dimension along which the lines run. The last gives a matrix's rows.
            weighted: Whether each draw is in proportion to the values that are left. A stored 0 is then never drawn.
            generator: The `torch.Generator` to draw from, on any device. By default the CPU's.
        """
        return FUNCTIONS["keep_random"](self, k, dim, weighted, generator)  # type: ignore[no-any-return]

    @eager_only
    def tocoo(self) -> "SparseTensor":
        """This tensor if it is COO, and otherwise a COO copy."""
        return FUNCTIONS["to_format"](self, "coo")  # type: ignore[no-any-return]

    @eager_only
    def tocsr(self) -> "SparseTensor":
        """This matrix if it is CSR, and otherwise a CSR copy."""
        return FUNCTIONS["to_format"](self, "csr")  # type: ignore[no-any-return]

    @eager_only
    def tocsc(self) -> "SparseTensor":
        """This matrix if it is CSC, and otherwise a CSC copy."""
        return FUNCTIONS["to_format"](self, "csc")  # type: ignore[no-any-return]

    @eager_only
    def to_scipy(self) -> "scipy.sparse.sparray":
        """A copy as a SciPy sparse array of the same format. Half floats, which SciPy lacks, become float32."""
        return FUNCTIONS["to_scipy"](self)

    @eager_only
    def to_native(self) -> Tensor:
        """A differentiable copy in torch's own sparse layout of the same format."""
        return FUNCTIONS["to_native"](self)  # type: ignore[no-any-return]

    @eager_only
    def to_pyg(self) -> "SparseTensor":
        """This matrix as PyTorch Geometric's `adj_t`, in which entry (i, j) is an edge from node j to node i.

        The result reports a sparse `layout` and is differentiable. It is an alias of a CSR matrix, and a read-only
        CSR copy of any other.
        """
        return FUNCTIONS["to_pyg"](self)  # type: ignore[no-any-return]

    __matmul__, __rmatmul__ = binary(torch.matmul), binary(torch.matmul, reflected=True)
    __add__, __radd__, __iadd__ = arithmetic("add")
    __sub__, __rsub__, __isub__ = arithmetic("sub")
    __mul__, __rmul__, __imul__ = arithmetic("mul")
    __truediv__, __rtruediv__, __itruediv__ = arithmetic("truediv")
    __floordiv__, __rfloordiv__, __ifloordiv__ = arithmetic("floordiv")
    __mod__, __rmod__, __imod__ = arithmetic("mod")
    __pow__, __rpow__, __ipow__ = arithmetic("pow")
    __and__, __rand__, __iand__ = arithmetic("and")
    __or__, __ror__, __ior__ = arithmetic("or")
    __xor__, __rxor__, __ixor__ = arithmetic("xor")
    __lshift__, __rlshift__, __ilshift__ = arithmetic("lshift")
    __rshift__, __rrshift__, __irshift__ = arithmetic("rshift")
    __eq__, __ne__, __lt__ = binary(torch.eq), binary(torch.ne), binary(torch.lt)
    __le__, __gt__, __ge__ = binary(torch.le), binary(torch.gt), binary(torch.ge)
    __neg__, __pos__ = unary("neg"), unary("pos")
    __abs__, __invert__ = unary("abs"), unary("invert")
    __hash__ = Tensor.__hash__

    @eager_only
    def __getitem__(self, key: Any) -> Tensor:
        return FUNCTIONS[Tensor.__getitem__](self, key)  # type: ignore[no-any-return]

    @eager_only
    def __setitem__(self, key: Any, value: Any) -> None:
        FUNCTIONS[Tensor.__setitem__](self, key, value)

    @eager_only
    def __iter__(self) -> Iterator[Tensor]:
        return FUNCTIONS["iterate"](self)  # type: ignore[no-any-return]

    @eager_only
    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        contents = self._contents
        fields = [f"format={self.format!r}", f"shape={self._pattern.shape}", f"nnz={self.nnz}"]
        if not contents.pattern.store.traced:
            fields += [f"density={self.density:.3g}", f"nbytes={self.nbytes}"]
        fields.append(f"dtype={contents.values.dtype}")
        if contents.fill != 0:
            fields.append(f"fill_value={contents.fill}")
        if not contents.values.is_cpu:
            fields.append(f"device='{contents.values.device}'")
        if self.requires_grad:
            fields.append("requires_grad=True")
        return "\n".join([f"SparseTensor({', '.join(fields)})", *entry_lines(self._pattern, contents.values)])

    @classmethod
    @eager_only
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if len(types) > 1 and not all(issubclass(kind, Tensor) for kind in types):
            return NotImplemented  # An array that is built on tensors, such as a distributed one, knows both.
        handler = FUNCTIONS.get(func)
        if handler is None:
            if func not in METADATA:
                raise unsupported(func)
            with on_the_wrapper():
                return func(*args, **(kwargs or {}))
        if not kwargs:
            return handler(*args)
        kwargs = {NUMPY_NAMES.get(name, name): value for name, value in kwargs.items()}
        out = kwargs.pop("out", None)
        if out is None:
            return handler(*args, **kwargs)
        # Where only `out` is sparse, the call is no longer ours once it is gone.
        return FUNCTIONS[WRITE_OUT](out, func(*args, **kwargs))

    @classmethod
    @eager_only
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func not in OPERATORS:
            error = unsupported(func)
            error.add_note(
                "Under torch.func, close over a SparseTensor or build it with with_values; do not pass it in."
            )
            raise error
        with torch.no_grad(), with_torch_function():
            return OPERATORS[func](*args, **(kwargs or {}))

    # torch.compile takes a tensor apart into these three plain ones.
    @property
    def _inner_values(self) -> Tensor:
        if address := _address(self._contents):
            _taken_apart[address] = self._contents
        return self._contents.values

    _inner_first = property(lambda self: self._contents.pattern.taken_apart()[0])
    _inner_second = property(lambda self: self._contents.pattern.store.arrays[1])

    def __tensor_flatten__(self) -> tuple[list[str], tuple[str, str, bool]]:
        contents = self._contents
        names = ["_inner_values", "_inner_first", "_inner_second"][: 1 + len(contents.pattern.store.arrays)]
        # The fill goes as text because guards compare with ==, for which NaN differs from itself and -0.0 is 0.0.
        return names, (self.format, str(contents.fill), contents.writable)

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor],
        metadata: tuple[str, str, bool],
        outer_size: Sequence[int],
        outer_stride: Sequence[int],
    ) -> "SparseTensor":
        (format, text, writable), values = metadata, inner["_inner_values"]
        pattern = Pattern.rejoined(
            format, outer_size, *(inner[name] for name in ("_inner_first", "_inner_second") if name in inner)
        )
        kind = complex if values.is_complex() else float if values.is_floating_point() else int
        fill = text == "True" if values.dtype == torch.bool else kind(text)
        contents = _rejoined(Contents(pattern, values, fill, writable))
        return SparseTensor._holding(contents, contents.pattern.format != format, outer_stride)

    def _stable_hash_for_caching(self) -> str:
        """All that a compiled graph depends on, for the compiler's cache on disk."""
        names, metadata = self.__tensor_flatten__()
        inner = [(array.shape, array.stride(), array.dtype, array.device) for array in attrgetter(*names)(self)]
        return repr((self.shape, self.requires_grad, metadata, inner))

    def __coerce_tangent_metadata__(self) -> "SparseTensor":
        """What a compiled graph should expect as this output's gradient."""
        values = self._contents.values
        return self._holding(Contents(self._pattern, values, zero_of(values.dtype)), strides=self.stride())

    def __coerce_same_metadata_as_tangent__(self, metadata: Any, kind: type | None = None) -> Tensor:
        if kind is Tensor:
            return self.to_dense()
        return FUNCTIONS["to_format"](self, metadata[0]).__coerce_tangent_metadata__()  # type: ignore[no-any-return]

    if TYPE_CHECKING:

        def detach(self) -> "SparseTensor": ...
        def clone(self, *, memory_format: torch.memory_format | None = None) -> "SparseTensor": ...
        def to(self, *args: Any, **kwargs: Any) -> "SparseTensor": ...
        def requires_grad_(self, mode: bool = True) -> "SparseTensor": ...
