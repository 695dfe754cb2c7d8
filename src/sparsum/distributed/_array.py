"""What dense and sparse distributed arrays have in common, and how torch's functions reach their handlers."""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, NoReturn, Self

import torch
from torch import Tensor

from sparsum._tensor import eager_only
from sparsum._tensor.operators import BINARY, COMPARISONS, OPERANDS, UNARY
from sparsum._tensor.tensor import NUMPY_NAMES
from sparsum.distributed._comm import Communicator
from sparsum.distributed._dispatch import HANDLERS, Function, unsupported
from sparsum.distributed._partition import Partition


class Distributed:
    """A block on each rank, cut along `_axis`. A replicated array is a single block on a communicator of one rank."""

    _axis: ClassVar[int] = 0
    # NumPy's scalars then leave arithmetic to the reflected operators.
    __array_ufunc__ = None

    def __init__(self, block: Tensor, partition: Partition) -> None:
        self._block, self._partition = block, partition
        shape = list(block.shape)
        shape[self._axis] = partition.extent
        self._shape = torch.Size(shape)

    def _with(self, block: Any) -> Self:
        """An array that is laid out as this one."""
        return type(self)(block, self._partition)

    @property
    def larray(self) -> Tensor:
        """This rank's block. It shares values and autograd with the array."""
        return self._block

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
        return self

    @property
    def grad(self) -> Self | None:
        return None if self._block.grad is None else self._with(self._block.grad)

    @grad.setter
    def grad(self, gradient: Self | None) -> None:
        if gradient is not None and getattr(gradient, "_partition", None) != self._partition:
            raise ValueError("grad must be None, or a distributed array with this one's partition")
        self._block.grad = None if gradient is None else gradient._block

    def astype(self, dtype: torch.dtype) -> Self:
        """A copy with another dtype."""
        return self._with(self._block.to(dtype, copy=True))

    def gather(self) -> Tensor:
        """The whole, as a copy on every rank."""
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
        raise unsupported("assignment to a part", "on a distributed array (torch.where and masked_fill_ are)")

    def _refuse_conversion(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(f"a {type(self).__name__} holds only this rank's block: call gather() first, or use larray")

    __bool__ = __iter__ = __array__ = __reduce__ = _refuse_conversion

    def __deepcopy__(self, memo: Any) -> Self:
        return self._with(self._block.__deepcopy__(memo))

    def __getattr__(self, name: str) -> Any:
        """Tensor's methods, which are handled as torch's functions are."""
        method = None if name.startswith("_") else getattr(Tensor, name, None)
        if not callable(method):
            raise AttributeError(f"a {type(self).__name__} has no attribute {name!r}: try gather() or larray first")
        return functools.partial(dispatch, method, self)

    @classmethod
    def __torch_function__(
        cls, func: Function, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return dispatch(func, *args, **(kwargs or {}))


def _arrays_in(arguments: Iterable[Any]) -> Iterator[Distributed]:
    for argument in arguments:
        if isinstance(argument, Distributed):
            yield argument
        elif type(argument) in (tuple, list):
            yield from _arrays_in(argument)


def _unwrapped(argument: Any) -> Any:
    if type(argument) in (tuple, list):
        return type(argument)(map(_unwrapped, argument))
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
    comms = {array._partition.comm for array in _arrays_in((*args, *kwargs.values()))}
    if len(comms) > 1:
        if len({comm._home for comm in comms}) > 1:
            raise ValueError("the operands are on different communicators: build them with the same comm=")
        # Beside split data, a replicated array is a plain tensor.
        args, kwargs = _unwrapped(args), {name: _unwrapped(value) for name, value in kwargs.items()}
    return handler(function, *args, **kwargs)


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
