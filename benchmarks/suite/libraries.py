"""Each library's types, and its best spelling of each operation."""

import ctypes
import importlib.util
import operator
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
import torch

import sparsum as ss


class Library(NamedTuple):
    sparse: Callable  # from SciPy's CSR
    dense: Callable  # from a NumPy array
    back: Callable  # from a result to NumPy or SciPy
    operations: dict
    indices: Callable | None = None  # as `dense`, for triplets


def _same(operand):
    return operand


def _from_torch(result):
    return ss.asarray(result).to_scipy() if result.layout != torch.strided or hasattr(result, "nnz") else result.numpy()


def sparsum():
    def step(A, _, X, weights):
        A, X = A.detach().requires_grad_(), X.detach().requires_grad_()
        return torch.autograd.grad(A @ X, (A, X), weights)[1]

    operations = {
        "step": step,
        "product": operator.matmul,
        "sparse product": operator.matmul,
        "sampled": lambda A, L, R: ss.einsum("ij,ik,jk->ij", A, L, R),
        "double": lambda A: A + A,
        "add": operator.add,
        "transpose": lambda A: A.T.tocsr(),
        "build": lambda indices, values, shape: ss.coo_tensor(indices, values, shape).tocsr(),
        "triangles": lambda A: ss.einsum("ij,jk,ik->", A, A, A),
    }
    return Library(ss.asarray, torch.from_numpy, _from_torch, operations)


def scipy():
    operations = {
        "product": operator.matmul,
        "sparse product": operator.matmul,
        "double": lambda A: A + A,
        "add": operator.add,
        "transpose": lambda A: A.T.tocsr(),
        "build": lambda indices, values, shape: sp.csr_array((values, tuple(indices)), shape),
        "triangles": lambda A: (A @ A * A).sum(dtype=np.float64),
    }
    return Library(_same, _same, _same, operations)


def torch_sparse():
    def csr(matrix):
        arrays = map(torch.from_numpy, (matrix.indptr, matrix.indices, matrix.data))
        return torch.sparse_csr_tensor(*arrays, matrix.shape, check_invariants=False)

    def build(indices, values, shape):
        return torch.sparse_coo_tensor(indices, values, shape, check_invariants=False).coalesce().to_sparse_csr()

    def step(A, transpose, X, weights):
        """By hand, with the transpose stored, since autograd would pass through a dense matrix."""
        A @ X
        torch.sparse.sampled_addmm(A, weights, X.T, beta=0)
        return transpose @ weights

    operations = {
        "step": step,
        "product": operator.matmul,
        "sparse product": operator.matmul,
        "sampled": lambda A, L, R: torch.sparse.sampled_addmm(A, L, R.T, beta=0),
        "double": lambda A: A + A,
        "add": operator.add,
        "transpose": lambda A: A.t().to_sparse_csr(),
        "build": build,
    }
    return Library(csr, torch.from_numpy, _from_torch, operations)


class _Inspected:
    """A matrix that MKL optimises at its first product with a dense operand."""

    NO_TRANSPOSE, ROW_MAJOR, EXPECTED_CALLS = 10, 101, 10_000

    class Description(ctypes.Structure):
        _fields_ = (("type", ctypes.c_int), ("mode", ctypes.c_int), ("diagonal", ctypes.c_int))

    GENERAL = Description(20, 40, 50)

    def __init__(self, runtime, matrix):
        self.runtime, self.matrix, self.handle = runtime, matrix, ctypes.c_void_p()

    def _call(self, name, *arguments):
        pointers = [x.ctypes if isinstance(x, np.ndarray) else x for x in arguments]
        if status := getattr(self.runtime, f"mkl_sparse_{name}")(*pointers):
            raise RuntimeError(f"mkl_sparse_{name} returned {status}")

    def __matmul__(self, dense):
        matrix, handle, width = self.matrix, self.handle, dense.shape[-1]
        kind, layout = ("mv", []) if dense.ndim == 1 else ("mm", [self.ROW_MAJOR])
        widths = [width] * len(layout)
        if not handle:
            arrays = matrix.indptr, matrix.indptr[1:], matrix.indices, matrix.data
            self._call("s_create_csr", ctypes.byref(handle), 0, *matrix.shape, *arrays)
            self._call(
                f"set_{kind}_hint", handle, self.NO_TRANSPOSE, self.GENERAL, *layout, *widths, self.EXPECTED_CALLS
            )
            self._call("optimize", handle)
        out = np.empty(matrix.shape[:1] + dense.shape[1:], np.float32)
        left = self.NO_TRANSPOSE, ctypes.c_float(1), handle, self.GENERAL, *layout
        self._call(f"s_{kind}", *left, dense, *widths, *widths, ctypes.c_float(0), out, *widths)
        return out


def _mkl_runtime():
    """The path of MKL's library, which `pip install mkl` puts beside Python's own."""
    return os.environ.get("MKL_RT") or next(map(str, Path(sys.prefix, "lib").glob("libmkl_rt.so*")), None)


def mkl():
    os.environ["MKL_RT"] = _mkl_runtime()  # sparse_dot_mkl reads it.
    runtime, operations = ctypes.CDLL(_mkl_runtime()), {"product": operator.matmul}
    if importlib.util.find_spec("sparse_dot_mkl"):
        from sparse_dot_mkl import dot_product_mkl

        operations["sparse product"] = lambda A, B: dot_product_mkl(A.matrix, B.matrix)
    return Library(lambda matrix: _Inspected(runtime, matrix), _same, _same, operations)


def graphblas():
    import graphblas as gb

    def back(result):
        if isinstance(result, gb.Scalar):
            return np.float64(result.get(0))
        return gb.io.to_scipy_sparse(result) if result.ndim == 2 else result.to_dense(0)

    def build(indices, values, shape):
        return gb.Matrix.from_coo(*indices, values, nrows=shape[0], ncols=shape[1], dup_op="plus")

    operations = {
        "product": lambda A, X: (A @ X).new(),
        "sparse product": lambda A, B: (A @ B).new(),
        "sampled": lambda A, L, R: (L @ R.T).new(mask=A.S),
        "double": lambda A: A.ewise_add(A).new(),
        "add": lambda A, B: A.ewise_add(B).new(),
        "transpose": lambda A: A.T.new(),
        "build": build,
        "triangles": lambda A: (A @ A).new(mask=A.S).ewise_mult(A).new().reduce_scalar(gb.monoid.plus["FP64"]).new(),
    }
    kinds = {1: gb.Vector, 2: gb.Matrix}
    return Library(gb.io.from_scipy_sparse, lambda x: kinds[x.ndim].from_dense(x), back, operations, _same)


def installed():
    optional = {"MKL": (mkl, _mkl_runtime()), "GraphBLAS": (graphblas, importlib.util.find_spec("graphblas"))}
    found = {name: load for name, (load, is_there) in optional.items() if is_there}
    return {"sparsum": sparsum, "SciPy": scipy, "torch.sparse": torch_sparse} | found
