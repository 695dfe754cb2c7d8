"""Attention, semirings, top-k and a pruned layer, against their specialists.

The rows of GraphBLAS and sparse_dot_topn need `pip install python-graphblas sparse-dot-topn`.
"""

import importlib.util
import math

import scipy.sparse as sp
import torch
import torch.nn.functional as F
from suite import matrices, measure, report
from torch_geometric.utils import scatter, softmax

import sparsum as ss
from sparsum._cli import peers
from sparsum._cli.timing import Prepared, best_seconds

# Of a generated graph. PyTorch Geometric's attention holds several arrays of entries x heads x width.
ENTRIES = 400_000
HEADS, WIDTH, COLUMNS, KEPT = 4, 16, 64, 10
LAYER, TOKENS, ZEROS = (3072, 768), 512, (0.7, 0.8, 0.9)


def trained(function, *operands):
    leaves = [x.contiguous().requires_grad_() for x in operands]
    return lambda: torch.autograd.grad(function(*leaves).square().sum(), leaves)[0]


def attention(A):
    (i, j), mask, n = A.indices(), A > 0, len(A)
    given = torch.randn(3, n, HEADS, WIDTH, device=A.device)

    def gathered(q, k, v):
        weights = softmax((q.index_select(0, i) * k.index_select(0, j)).sum(-1) / math.sqrt(WIDTH), i, num_nodes=n)
        return scatter(weights[..., None] * v.index_select(0, j), i, dim_size=n)

    def fused(*qkv):
        return F.scaled_dot_product_attention(*(x.transpose(0, 1) for x in qkv), attn_mask=mask)

    return trained(fused, *given), trained(gathered, *given)


def maximum(A):
    """torch has this kernel on the CPU alone."""
    X, (i, j) = torch.randn(len(A), COLUMNS, device=A.device), A.indices()
    native = torch.sparse_csr_tensor(A.crow_indices().int(), j.int(), A.values(), A.shape)

    def theirs(X):
        return (
            torch.sparse.mm(native, X, "amax") if X.is_cpu else scatter(A.values()[:, None] * X[j], i, 0, len(A), "max")
        )

    return trained(lambda X: torch.sparse.mm(A, X, "amax"), X), trained(theirs, X)


def min_plus(A, is_sparse):
    import graphblas as gb

    S, x = A.to_scipy(), torch.rand(len(A))
    a = gb.io.from_scipy_sparse(S)
    other = a if is_sparse else gb.Vector.from_dense(x.numpy())
    ours = Prepared(lambda B: ss.matmul(B, B, semiring="min_plus"), lambda: [ss.asarray(S.copy())])
    return ours if is_sparse else lambda: ss.matmul(A, x, semiring="min_plus"), lambda: gb.semiring.min_plus(
        a @ other
    ).new()


def largest(A):
    from sparse_dot_topn import sp_matmul_topn

    B = A.T.tocsr()
    a, b = (sp.csr_matrix(x.to_scipy()) for x in (A, B))
    return lambda: ss.matmul(A, B, topk=KEPT), lambda: sp_matmul_topn(
        a, b, top_n=KEPT, n_threads=torch.get_num_threads()
    )


# Each has the package that its peer needs, if that is for the CPU alone.
OPERATIONS = {
    f"Attention, {HEADS} heads of {WIDTH}, with gradients, against PyG": (attention, None),
    f"Row maxima of {COLUMNS} columns, with the gradient, against torch": (maximum, None),
    "`min_plus` with a vector, against GraphBLAS": (lambda A: min_plus(A, False), "graphblas"),
    "`min_plus` of two sparse matrices, against GraphBLAS": (lambda A: min_plus(A, True), "graphblas"),
    f"`topk={KEPT}` of `A @ A.T`, against sparse_dot_topn": (largest, "sparse_dot_topn"),
}


def magnitude(result):
    """The peers' layouts differ, and so does what they hold for an empty row."""
    if isinstance(result, torch.Tensor):
        numbers = result.values() if isinstance(result, ss.SparseTensor) else result
    else:
        numbers = torch.from_numpy(result.data if sp.issparse(result) else result.to_coo()[-1])
    return numbers.double().nan_to_num(0, 0, 0).abs().sum().cpu()


def ratio(title, ours, theirs, device):
    measure.check(
        title,
        *(magnitude(side.call(*side.prepare()) if isinstance(side, Prepared) else side()) for side in (ours, theirs)),
    )
    ours, theirs = best_seconds(ours, theirs, **({"clock": peers.event_seconds} if device == "cuda" else {}))
    return theirs / ours


def graphs(folder, device="cpu"):
    ratios = {}
    made = {name: lambda make=make: make(ENTRIES) for name, make in matrices.GENERATED.items()}
    for name, make in (matrices.sources(folder) if folder else made).items():
        if (A := ss.asarray(matrices.tidy(make())).to(device)).shape[0] != A.shape[1]:
            continue
        for title, (sides, package) in OPERATIONS.items():
            if package is None or (device == "cpu" and importlib.util.find_spec(package)):
                ratios.setdefault(title, {})[name] = ratio(title, *sides(A), device)
    return report.summary(ratios)


def pruned_layer(device="cpu"):
    def step(layer, x):
        return lambda: torch.autograd.grad(layer(x).square().sum(), (x, *layer.parameters()))[0]

    def row(zeros, shape):
        dense, x = (
            torch.nn.Linear(*shape[::-1], device=device),
            torch.randn(TOKENS, shape[1], device=device).requires_grad_(),
        )
        dense.weight.data *= torch.rand(shape, device=device) > zeros
        sparse = ss.nn.SparseLinear(ss.asarray(dense.weight.data), dense.bias.data)
        return ratio("A pruned layer", step(sparse, x), step(dense, x), device)

    shapes = LAYER, LAYER[::-1]
    header = ["Zeros", *(f"Ratio, {inputs} to {outputs}" for outputs, inputs in shapes)]
    return report.table(header, [[f"{zeros:.0%}", *(row(zeros, shape) for shape in shapes)] for zeros in ZEROS])


if __name__ == "__main__":
    parser = report.parser(__doc__, takes_folder=True)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    options = report.start(parser)
    print(graphs(options.folder, options.device), pruned_layer(options.device), sep="\n")
