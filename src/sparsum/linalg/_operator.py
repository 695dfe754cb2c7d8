"""The user's A for solvers that need only its products: a sparse or distributed matrix, a function, a LinearOperator.

Products take and give a rank's own rows, of shape [n] or [n, k]. They leave their argument alone, and the caller may
overwrite their result.
"""

import abc
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsum._kernels.arrays import CPU
from sparsum._ops.create.construct import asarray, is_foreign_sparse
from sparsum._tensor import SparseTensor, values_of
from sparsum.linalg import _checks as checks
from sparsum.linalg._adjoint import constant_map
from sparsum.linalg._layout import Layout, Operator, Vectors

# Between a function and its transpose. It leaves room for a function that itself solves to a tolerance.
MOST_MISMATCH = 1e-3


class LinearMap(abc.ABC):
    """`layout` sums over vectors. An `axis` of 0 means vectors as long as A's columns, and 1 as long as its rows."""

    name: str
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    layout: Vectors

    @abc.abstractmethod
    def product(self, transposed: int = 0) -> Operator:
        """x -> A x or A^T x, outside autograd. Keep it for all of a solver's steps."""

    @abc.abstractmethod
    def differentiable(self, x: Tensor, transposed: int = 0) -> Tensor:
        """A x or A^T x, through which gradients reach A's values, or the tensors that a function closes over."""

    def adjoint_product(self) -> Operator:
        """x -> A^H x, outside autograd."""
        return conjugated(self.product(1), self.dtype)

    def own_length(self, axis: int = 0) -> int:
        return self.shape[axis]

    def inward(self, operand: Any, name: str, axis: int = 0) -> Tensor:
        """This rank's rows of the user's vector or columns."""
        is_replicated = checks.is_distributed(operand) and operand.split is None
        whole = checks.dense_operand(self.name, operand.larray if is_replicated else operand, name)
        checks.check_right_side(self, whole, name, axis)
        return whole

    def outward(self, rows: Tensor, axis: int = 0) -> Any:
        return rows

    def applying(self, function: Callable[[Any], Any], name: str, rows: Tensor) -> Tensor:
        """The user's square function on a rank's rows. It gets a copy, which it may overwrite."""
        return self.inward(function(self.outward(rows.clone())), f"the result of {name}").reshape(rows.shape)


class MatrixMap(LinearMap):
    """A matrix with entries. `flip` is 1 if `layout` is that of its transpose."""

    layout: Layout

    def __init__(self, name: str, matrix: Any, layout: Layout, values: Tensor, flip: int = 0) -> None:
        self.name, self.matrix, self.layout, self.values, self.flip = name, matrix, layout, values, flip
        self.shape, self.dtype, self.device = torch.Size(matrix.shape), values.dtype, values.device

    def product(self, transposed: int = 0) -> Operator:
        return self.layout.operator(self.flip ^ transposed, self.values.detach())

    def differentiable(self, x: Tensor, transposed: int = 0) -> Tensor:
        return self.layout.spmm(self.layout.where, (self.flip ^ transposed,), self.values, x)


class FunctionMap(LinearMap):
    """A linear torch function of one vector. Its transpose comes from autograd."""

    def __init__(self, name: str, function: Callable[[Tensor], Any], shape: tuple[int, int], like: Tensor) -> None:
        self.name, self.function, self.layout = name, function, Vectors()
        self.shape, self.dtype, self.device = torch.Size(shape), like.dtype, like.device

    def _of_vector(self, vector: Tensor) -> Tensor:
        # The function may overwrite its argument, or return memory that it uses again.
        image = self.inward(self.function(vector.clone(memory_format=torch.contiguous_format)), "the result of A")
        return image.reshape(self.shape[0]).clone()

    def _of_transpose(self, vector: Tensor) -> Tensor:
        with torch.enable_grad():
            origin = vector.new_zeros(self.shape[1], requires_grad=True)
            return torch.autograd.grad(self._of_vector(origin), origin, vector.conj(), create_graph=True)[0].conj()

    def differentiable(self, x: Tensor, transposed: int = 0) -> Tensor:
        return by_columns(self._of_transpose if transposed else self._of_vector, x, self.shape[transposed])

    def product(self, transposed: int = 0) -> Operator:
        if not transposed:
            return torch.no_grad()(lambda x: self.differentiable(x).detach())
        if (recorded := self.recorded_transpose) is None:
            raise NotImplementedError(
                f"{self.name} needs the transpose of the function A here, but autograd cannot give it. Write A as a "
                "linear function of differentiable torch operations (with create_graph=True, if it calls "
                "torch.autograd.grad) outside inference mode, or pass a LinearOperator that has rmatvec"
            )
        return recorded

    @functools.cached_property
    def recorded_transpose(self) -> Operator | None:
        """From the graph of one call, so it stays that of today's A if the function's variables are bound anew."""
        with torch.inference_mode(False), torch.enable_grad():
            u, v = (self._noise(axis) for axis in (0, 1))
            try:
                image = self._of_vector(v.requires_grad_())
            except RuntimeError:  # As from .numpy(). Any other fault is raised again by the plain product.
                return None

            def pull_back(vector: Tensor) -> Tensor:
                (found,) = torch.autograd.grad(image, v, vector.conj(), retain_graph=True, materialize_grads=True)
                return found.detach().conj().clone(memory_format=torch.contiguous_format)

            transpose = functools.partial(by_columns, pull_back, length=self.shape[1])
            return transpose if image.requires_grad and _mirrors(u, image.detach(), transpose(u), v.detach()) else None

    def _noise(self, axis: int) -> Tensor:
        return self.layout.noise_like(torch.empty(self.shape[axis], dtype=self.dtype, device=self.device), 1 + axis)


class ScipyMap(FunctionMap):
    """A LinearOperator. It works on the CPU, and holds nothing that has a gradient."""

    def __init__(self, name: str, operator: Any, like: Tensor) -> None:
        super().__init__(name, through_numpy(operator.dot), operator.shape, like)
        self._of_adjoint = through_numpy(lambda x: operator.rmatvec(x) if x.ndim == 1 else operator.rmatmat(x))

    def differentiable(self, x: Tensor, transposed: int = 0) -> Tensor:
        return constant_map(lambda flip, x: self.product(flip)(x), transposed, x)

    @functools.cached_property
    def recorded_transpose(self) -> Operator | None:
        u, v, transpose = self._noise(0), self._noise(1), conjugated(self._of_adjoint, self.dtype)
        try:
            return transpose if _mirrors(u, self.function(v), transpose(u), v) else None
        except NotImplementedError:
            return None

    def product(self, transposed: int = 0) -> Operator:
        if transposed and self.recorded_transpose is None:
            raise NotImplementedError(
                f"{self.name} needs A's adjoint here, but the LinearOperator's rmatvec is missing, or is not the "
                "adjoint of its matvec"
            )
        return super().product(transposed) if transposed else self.function


def _mirrors(u: Tensor, of_v: Tensor, transposed_of_u: Tensor, v: Tensor) -> bool:
    """Whether u^T (A v) = (A^T u)^T v, roughly. NaN passes, for the solver to report."""
    size = torch.linalg.vector_norm(of_v) + torch.linalg.vector_norm(transposed_of_u)
    return not (u @ of_v - transposed_of_u @ v).abs() > MOST_MISMATCH * size


def by_columns(apply: Operator, x: Tensor, length: int | None = None) -> Tensor:
    """A function of one vector on each column. Given several, `d * x` could broadcast along the wrong axis."""
    if x.dim() == 1:
        return apply(x)
    if x.shape[1] == 1:
        return apply(x[:, 0])[:, None]
    columns = [apply(column) for column in x.unbind(1)]
    return torch.stack(columns, 1) if columns else x.new_zeros(len(x) if length is None else length, 0)


def conjugated(apply: Operator, dtype: torch.dtype) -> Operator:
    """The product with the conjugate matrix."""
    return (lambda x: apply(x.conj_physical()).conj_physical()) if dtype.is_complex else apply


def through_numpy(apply: Callable[[Any], Any]) -> Operator:
    """SciPy only guesses a LinearOperator's dtype, so the result takes the argument's."""

    def run(x: Tensor) -> Tensor:
        result = torch.from_numpy(apply(x.numpy(force=True).copy()).copy())
        if not torch.can_cast(result.dtype, x.dtype):
            raise RuntimeError(f"the LinearOperator gives {result.dtype} but b is {x.dtype}: convert b with .to()")
        return result.to(x)

    return run


def is_scipy_operator(A: Any) -> bool:
    """A program that holds one has imported that package. No other should pay for it."""
    return isinstance(A, getattr(sys.modules.get("scipy.sparse.linalg"), "LinearOperator", ()))


def linear_map(name: str, A: Any, like: Any = None, *, square: bool = True, columns: int | None = None) -> LinearMap:
    """`like` is the user's b or v0. It gives a function its rows, dtype and device; `columns` gives it its width."""
    if checks.is_distributed(A):
        from sparsum.linalg._iterative.split import split_map

        return split_map(name, A, square)
    A = asarray(A) if is_foreign_sparse(A) else A
    if isinstance(A, SparseTensor):
        checks.check_matrix(name, A, square=square)
        return MatrixMap(name, A, Layout(A._pattern), values_of(A))
    if not callable(A):
        raise TypeError(
            f"{name} needs a sparse A, a function or a LinearOperator, not {type(A).__name__}: "
            "convert it with ss.asarray"
        )
    found: LinearMap
    if is_scipy_operator(A):
        if like is None:
            dtype = getattr(torch, str(A.dtype), None)
            like = torch.empty(0, dtype=dtype if dtype in checks.DTYPES else torch.float64, device=CPU)
        found = ScipyMap(name, A, checks.dense_operand(name, like))
    elif like is None or not (like := checks.dense_operand(name, like)).dim():
        raise TypeError(f"{name} needs a vector beside a function A, to tell its size and dtype")
    else:
        found = FunctionMap(name, A, (len(like), len(like) if columns is None else columns), like)
    checks.check_shape_and_dtype(name, found, square=square)
    return found
