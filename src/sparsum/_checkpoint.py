"""Saving and copying. Files name `sparsum._checkpoint.rebuild`, so that path and what it reads can never change.

A tensor is saved as three nested records: tensor, contents, pattern. pickle writes each object once, so aliases
still share their contents after loading, and tensors on one pattern still share that.
"""

import copy
import copyreg
import inspect
import pickle
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor

from sparsum._ops.common import checks
from sparsum._ops.create.construct import coo_tensor, csc_tensor, csr_tensor
from sparsum._ops.hooks.pyg import PygMatrix
from sparsum._pattern import Pattern
from sparsum._tensor import SparseTensor, implements
from sparsum._tensor.aliases import from_parts, parts_of
from sparsum._tensor.fill import checked_fill
from sparsum._tensor.tensor import Contents
from sparsum._torch import PARAMETER_FLAG, legacy_save, mark_as_parameter

VERSION = 2
# A record names the version that brought its kind, so older releases read all that they can.
_SINCE = {"pattern": 1, "contents": 1, "tensor": 1, "pyg": 2}
Record = tuple[Callable[..., Any], tuple[Any, ...]]
_CONSTRUCTORS: dict[str, Callable[..., SparseTensor]] = {"coo": coo_tensor, "csr": csr_tensor, "csc": csc_tensor}


def rebuild(version: int, kind: str, *fields: Any) -> Any:
    """One record of a saved SparseTensor. Nothing in it is trusted."""
    _require(type(version) is int and version >= 1, f"its format version is {version!r}")
    if version > VERSION:
        raise RuntimeError(
            f"this SparseTensor was saved in format version {version}, "
            f"but this sparsum reads versions up to {VERSION}: upgrade sparsum"
        )
    _require(kind in _READERS, f"it holds a record of the unknown kind {kind!r}")
    return _READERS[kind](*fields)


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(f"the saved SparseTensor is damaged: {problem}")


def _read_pattern(format: str, shape: Any, *arrays: Tensor) -> Pattern:
    shape = checks.checked_shape(shape)
    checks.check_format(format, shape)
    _require(
        [type(array) is Tensor and array.dim() for array in arrays] == ([2] if format == "coo" else [1, 1]),
        f"its index arrays are not those of {format.upper()}",
    )
    if all(array.is_meta for array in arrays):
        return Pattern(format, shape, *arrays)  # There is nothing to check, and nothing for a kernel to read.
    flags = torch.zeros(arrays[-1].shape[-1], dtype=torch.bool, device=arrays[-1].device)
    pattern = _CONSTRUCTORS[format](*arrays, flags, shape, index_dtype=arrays[-1].dtype)._pattern
    _require(all(map(torch.equal, pattern.arrays, arrays)), "its indices are unsorted or repeated")
    return pattern


def _read_contents(pattern: Pattern, values: Tensor, fill: complex) -> Contents:
    _require(isinstance(pattern, Pattern), "it has no pattern")
    values = checks.as_dense(values, "the saved values").detach()
    _require(values.shape == (pattern.nnz,), f"it has {pattern.nnz} entries, but values of shape {tuple(values.shape)}")
    return Contents(pattern.to(values.device), values, checked_fill(fill, values.dtype))


def _read_tensor(
    contents: Contents, transposed: bool, requires_grad: bool, is_parameter: bool, attributes: dict[str, Any]
) -> SparseTensor:
    _require(isinstance(contents, Contents), "it has no contents")
    _require(not transposed or contents.pattern.format != "coo", "it is a transposed alias in COO")
    tensor = from_parts(contents, transposed).requires_grad_(requires_grad)
    if is_parameter:
        mark_as_parameter(tensor)
    vars(tensor).update(_users_own(attributes))
    return tensor


def _read_pyg(*fields: Any) -> SparseTensor:
    tensor = _read_tensor(*fields)
    _require(tensor.format == "csr", "it is an adjacency matrix for PyG, but not in CSR")
    tensor.__class__ = PygMatrix
    return tensor


_READERS: dict[str, Callable[..., Any]] = {
    "pattern": _read_pattern,
    "contents": _read_contents,
    "tensor": _read_tensor,
    "pyg": _read_pyg,
}


def _record(kind: str, *fields: Any) -> Record:
    return rebuild, (_SINCE[kind], kind, *fields)


def _users_own(attributes: dict[str, Any]) -> dict[str, Any]:
    ours = {PARAMETER_FLAG, *SparseTensor.__annotations__, *vars(SparseTensor)}
    return {name: value for name, value in attributes.items() if name not in ours}


def _trimmed(array: Tensor) -> Tensor:
    """torch saves a view's whole storage."""
    return array.clone() if array.untyped_storage().nbytes() > array.nbytes else array


def _write_pattern(pattern: Pattern) -> Record:
    return _record("pattern", pattern.format, pattern.shape, *map(_trimmed, pattern.arrays))


def _write_contents(contents: Contents, prepare: Callable[[Tensor], Tensor] = _trimmed) -> Record:
    return _record("contents", contents.pattern, prepare(contents.values.detach()), contents.fill)


def _send_contents(contents: Contents) -> tuple[Any, ...]:
    return *_write_contents(contents, Tensor.detach), (None, {"shared": contents.shared})


def _refuse_legacy_files() -> None:
    """They fill their arrays only once every object has been rebuilt, which is too late to check indices."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code is getattr(legacy_save, "__code__", None):
            raise RuntimeError("a SparseTensor needs torch's zip format: drop _use_new_zipfile_serialization=False")


@implements(Tensor.__reduce_ex__)
def _write_tensor(tensor: SparseTensor, protocol: int) -> Record:
    _refuse_legacy_files()
    flags = tensor.requires_grad, isinstance(tensor, torch.nn.Parameter)
    kind = "pyg" if isinstance(tensor, PygMatrix) else "tensor"
    return _record(kind, *parts_of(tensor), *flags, _users_own(vars(tensor)))


@implements(Tensor.__deepcopy__)
def deepcopy(tensor: SparseTensor, memo: dict[int, Any]) -> SparseTensor:
    if not tensor.is_leaf:
        raise RuntimeError("Only graph leaves support the deepcopy protocol: use clone(), or detach() first")
    (old, transposed), is_parameter = parts_of(tensor), isinstance(tensor, torch.nn.Parameter)
    if id(old) not in memo:
        # A pattern never changes, so the copy shares it and its cache.
        memo[id(old)] = Contents(old.pattern, copy.deepcopy(old.values, memo), old.fill)
        memo.setdefault(id(memo), []).append(old)  # Its id must not be reused while the memo lives.
    memo[id(tensor)] = new = _read_tensor(memo[id(old)], transposed, tensor.requires_grad, is_parameter, {})
    vars(new).update(copy.deepcopy(_users_own(vars(tensor)), memo))
    if not is_parameter:
        new.grad = copy.deepcopy(tensor.grad, memo)
    return new


copyreg.pickle(Pattern, _write_pattern)
copyreg.pickle(Contents, _write_contents)
# Sending an array to another process moves it into shared memory. Values should move, so that both sides see writes.
# Index arrays go as bytes, since a pattern is known by their addresses.
ForkingPickler.register(Pattern, lambda pattern: (pickle.loads, (pickle.dumps(pattern),)))
ForkingPickler.register(Contents, _send_contents)
torch.serialization.add_safe_globals([rebuild])
