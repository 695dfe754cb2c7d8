"""What dense and sparse distributed arrays have in common, and how torch's functions reach their handlers."""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, NoReturn, Self, TypeVar, cast, overload

import torch
from torch import Tensor

from sparsum._tensor import eager_only
from sparsum._tensor.operators import BINARY, COMPARISONS, OPERANDS, UNARY
from sparsum._tensor.tensor import NUMPY_NAMES
from sparsum.distributed._collectives import on_one_rank
from sparsum.distributed._comm import compare_now, on_all_ranks
from sparsum.distributed._dispatch import HANDLERS, Function, Handler, unsupported
from sparsum.distributed._exchange import UNEQUAL_VALUES, Communicator, calling
from sparsum.distributed._gradients import check_writes, mark_block
from sparsum.distributed._lineage import SPOILED, UNWRITTEN, Lineage, derived
from sparsum.distributed._partition import Partition

Method = TypeVar("Method", bound=Function)

# These keep their input's lineage: they return the input itself on some ranks only, and name a rank's own device.
CASTS = frozenset(
    {"to", "type_as", "cpu", "cuda", "clone", "contiguous", "double", "float", "half", "bfloat16"}
    | {"long", "int", "short", "bool", "cfloat", "cdouble"}
)
# The results of these may share their input's memory.
_VIEWS = frozenset({"getitem", "detach", "T", "t", "squeeze", "unsqueeze", "real", "imag", "conj"})
_WRITES = frozenset({"setitem", *(name for symbol in BINARY for name in (f"i{symbol}", f"__i{symbol}__"))})


def tracked(method: Method) -> Method:
    """For a method that makes an array or communicates, and does not pass through `dispatch`."""

    @functools.wraps(method)
    def call(self: "Distributed", *args: Any, **kwargs: Any) -> Any:
        return in_lineage(self._partition.comm, method.__name__, method, (self, *args), kwargs)

    return cast(Method, call)


class Distributed:
    """A block on each rank, cut along `_axis`. A replicated array is a single block on a communicator of one rank."""

    _axis: ClassVar[int] = 0
    # The handlers that are written for this kind, unless all are.
    _handlers: ClassVar[set[Function] | None] = None
    # NumPy's scalars then leave arithmetic to the reflected operators.
    __array_ufunc__ = None

    def __init__(self, block: Tensor, partition: Partition) -> None:
        self._block, self._partition = block, partition
        shape = list(block.shape)
        shape[self._axis] = partition.extent
        self._shape = torch.Size(shape)
        self._birth = partition.comm._lineage or UNWRITTEN
        # What writes have added to the lineage since. Aliases share the list.
        self._writes = [UNWRITTEN]
        if partition.comm.size > 1 and block.requires_grad:
            mark_block(block)

    @classmethod
    def _taken_by(cls, handler: Handler) -> Handler:
        assert cls._handlers is not None
        cls._handlers.add(handler)
        return handler

    @property
    def _lineage(self) -> Lineage:
        return self._birth.plus(self._writes[0])

    @property
    def _traits(self) -> tuple[Any, ...]:
        """What all blocks have in common, though a cast or a write to `larray` can change it on one rank."""
        return (self.dtype,)

    def _check_writes(self) -> None:
        if torch.is_grad_enabled() and self._partition.comm.size > 1:
            check_writes(self._block)

    def _vouch(self) -> None:
        """Compare lineages at once, before code outside the dispatcher, such as a solver, takes the block."""
        comm = self._partition.comm
        if comm.size > 1 and comm._lineage is None:
            self._check_writes()
            compare_now(comm, derived("vouch", [self._lineage], self._traits))

    def _lend_block(self) -> Any:
        if (comm := self._partition.comm).size > 1:
            if self._lineage.values == SPOILED:
                raise ValueError(UNEQUAL_VALUES)
            comm._lent.append((comm._exchanges, self._lineage))
            self._check_writes()
            if not self._block.requires_grad:  # It may yet be made to.
                mark_block(self._block)
        return self._block

    def _with(self, block: Any) -> Self:
        """An array that is laid out as this one."""
        return type(self)(block, self._partition)

    @property
    def larray(self) -> Tensor:
        """This rank's block. It shares values and autograd with the array."""
        return self._lend_block()  # type: ignore[no-any-return]

    @property
    def shape(self) -> torch.Size:
        return self._shape

    gshape = shape

    @property
    def lshape(self) -> torch.Size:
        return self._block.shape

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def split(self) -> int | None:
        """The axis that is divided among the ranks, or None if each holds the whole."""
        return self._axis if self._partition.comm is self.comm else None

    @property
    def balanced(self) -> bool:
        """Whether the split axis is cut as `split=` cuts it, into lengths that differ by one at most."""
        return self._partition == Partition.even(self._partition.comm, self._partition.extent)

    def is_distributed(self) -> bool:
        """Whether the array is split, and over more than one rank."""
        return self._partition.comm.size > 1

    @property
    def comm(self) -> Communicator:
        return self._partition.comm._home

    @property
    def dtype(self) -> torch.dtype:
        return self._block.dtype

    @property
    def device(self) -> torch.device:
        return self._block.device

    @property
    def requires_grad(self) -> bool:
        return self._block.requires_grad

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self._block.requires_grad_(requires_grad)
        if self.split is not None and self._block.is_leaf:
            mark_block(self._block)
        return self

    @property
    @tracked
    def grad(self) -> Self | None:
        return None if self._block.grad is None else self._with(self._block.grad)

    @grad.setter
    def grad(self, gradient: Self | None) -> None:
        if gradient is not None and getattr(gradient, "_partition", None) != self._partition:
            raise ValueError("grad must be None, or a distributed array with this one's partition")
        self._block.grad = None if gradient is None else gradient._block

    @tracked
    def astype(self, dtype: torch.dtype) -> Self:
        """A copy with another dtype."""
        return self._with(self._block.to(dtype, copy=True))

    @overload
    def gather(self, root: None = None) -> Tensor: ...
    @overload
    def gather(self, root: int) -> Tensor | None: ...
    @tracked
    def gather(self, root: int | None = None) -> Tensor | None:
        """The whole, as a copy on every rank.

        Args:
            root: The only rank to get it. The others get None, and no gradient can come back.
        """
        if root is None:
            return self._whole()
        comm, extent = self._partition.comm, self._partition.extent

        def check() -> None:
            if not 0 <= operator.index(root) < self.comm.size:
                raise ValueError(f"root must be a rank from 0 to {self.comm.size - 1}, not {root}")

        on_all_ranks(comm, check)
        lengths = [extent * (self.split is None or rank == root) for rank in range(comm.size)]
        whole = self._on(Partition.of_lengths(comm, lengths))
        return on_one_rank(whole.clone() if whole is self._block else whole) if self.comm.rank == root else None

    def _whole(self) -> Tensor:
        raise NotImplementedError

    def _on(self, partition: Partition) -> Tensor:
        """This rank's block under another partition."""
        raise NotImplementedError

    def _counts_displs(self, counts: Partition) -> tuple[tuple[int, ...], tuple[int, ...]]:
        if self.split is None:
            raise ValueError("a replicated array has no counts and displacements: build it with split= or is_split=")
        return tuple(counts.lengths), counts.offsets[:-1]

    def _describe(self, **fields: Any) -> str:
        place = {"lshape": tuple(self.lshape), "split": self.split, "rank": f"{self.comm.rank} of {self.comm.size}"}
        fields = {"shape": tuple(self.shape), "dtype": self.dtype, **place, **fields}
        return f"{type(self).__name__}({', '.join(f'{name}={value}' for name, value in fields.items())})"

    def __len__(self) -> int:
        return self._shape[0]

    def __getitem__(self, key: Any) -> Any:
        return dispatch(operator.getitem, self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        dispatch(operator.setitem, self, key, value)

    def _refuse_conversion(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(f"a {type(self).__name__} holds only this rank's block: call gather() first, or use larray")

    __bool__ = __iter__ = __array__ = __reduce__ = _refuse_conversion

    @tracked
    def __deepcopy__(self, memo: Any) -> Self:
        return self._with(self._block.__deepcopy__(memo))

    def __getattr__(self, name: str) -> Any:
        """Tensor's methods, which are handled as torch's functions are."""
        method = None if name.startswith("_") else getattr(Tensor, name, None)
        if not callable(method):
            raise AttributeError(f"a {type(self).__name__} has no attribute {name!r}: try gather() or larray first")
        return functools.partial(dispatch, method, self)

    def __setattr__(self, name: str, value: Any) -> None:
        if name[0] != "_" and hasattr(Tensor, name) and not hasattr(type(self), name):
            raise AttributeError(f"the {name} of a {type(self).__name__} cannot be set: use copy_(), or work on larray")
        object.__setattr__(self, name, value)

    @classmethod
    def __torch_function__(
        cls, func: Function, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return dispatch(func, *args, **(kwargs or {}))


def arrays_in(arguments: Iterable[Any]) -> Iterator[Distributed]:
    for argument in arguments:
        if isinstance(argument, Distributed):
            yield argument
        elif type(argument) in (tuple, list):
            yield from arrays_in(argument)


def unwrapped(argument: Any) -> Any:
    if type(argument) in (tuple, list):
        return type(argument)(map(unwrapped, argument))
    return argument._block if isinstance(argument, Distributed) and argument.split is None else argument


@eager_only
def dispatch(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Call the handler, with all distributed operands on one communicator."""
    handler = HANDLERS.get(function)
    if handler is None:
        raise unsupported(function)
    if kwargs:
        if kwargs.pop("out", None) is not None:
            raise unsupported(function, "with out= on a distributed array")
        kwargs = {NUMPY_NAMES.get(name, name): value for name, value in kwargs.items()}
        if not args and "input" in kwargs:
            args = (kwargs.pop("input"),)
    comms = set()
    for array in arrays_in((*args, *kwargs.values())):
        if array._handlers is not None and handler not in array._handlers:
            raise unsupported(function, f"on a {type(array).__name__}")
        comms.add(array._partition.comm)
    if len(comms) > 1:
        if len({comm._home for comm in comms}) > 1:
            raise ValueError("the operands are on different communicators: build them with the same comm=")
        # Beside split data, a replicated array is a plain tensor.
        args, kwargs = unwrapped(args), {name: unwrapped(value) for name, value in kwargs.items()}
    comm = max(comms, key=lambda comm: comm.size)
    return in_lineage(comm, function.__name__, functools.partial(handler, function), args, kwargs)


def is_write(name: str, kwargs: dict[str, Any]) -> bool:
    return (name.endswith("_") and not name.endswith("__")) or name in _WRITES or bool(kwargs.get("inplace"))


def in_lineage(comm: Communicator, name: str, work: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run a call under a lineage that sums up its operands. The calls that it makes in turn belong to it."""
    if comm.size == 1 or comm._lineage is not None:
        return work(*args, **kwargs)
    first = args[0] if args and isinstance(args[0], Distributed) else None
    operands = (*args, *(value for key, value in kwargs.items() if key != "device"))
    arrays = list(arrays_in(operands))
    for array in arrays:
        array._check_writes()
    if first is not None and name in CASTS:
        lineage = first._lineage
    else:
        plain = [x for x in operands if not isinstance(x, Distributed)] + [array._traits for array in arrays]
        lineage = derived(name, (array._lineage for array in arrays), plain)
    with calling(comm, lineage):
        result = work(*args, **kwargs)
        if first is not None and is_write(name, kwargs):
            first._writes[0] = first._writes[0].plus(comm._lineage or lineage)
    if first is not None and name in _VIEWS and isinstance(result, Distributed):
        result._writes = first._writes
    return result


def _binary(function: Function, reflected: bool = False) -> Callable[[Distributed, Any], Any]:
    def operate(self: Distributed, other: Any) -> Any:
        if not isinstance(other, (Distributed, *OPERANDS)):
            return NotImplemented
        return dispatch(function, other, self) if reflected else dispatch(function, self, other)

    return operate


def _unary(function: Function) -> Callable[[Distributed], Any]:
    return lambda self: dispatch(function, self)


for _symbol in (*BINARY, *COMPARISONS):
    setattr(Distributed, f"__{_symbol}__", _binary(getattr(operator, f"__{_symbol}__")))
for _symbol in BINARY:
    setattr(Distributed, f"__r{_symbol}__", _binary(getattr(operator, f"__{_symbol}__"), reflected=True))
    if _symbol != "matmul":
        setattr(Distributed, f"__i{_symbol}__", _binary(getattr(operator, f"__i{_symbol}__")))
for _symbol in UNARY:
    setattr(Distributed, f"__{_symbol}__", _unary(getattr(operator, _symbol)))
