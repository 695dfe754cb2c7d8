"""The library on a device that is not the default one. test_gpu.py runs this file on the stand-in and on a GPU.

New tensors lie on the host here, so an operation that forgets to name its operand's device fails.
"""

import itertools

import pytest
import torch
import torch.nn.functional as F
from oracle import FORMATS, dense, sparse
from torch.testing import assert_close

import sparsum as ss
from sparsum._kernels.portable import spgemm

pytestmark = pytest.mark.host


def assigned(A, key, value):
    A = A.clone()
    A[key] = value
    return A


def definite(A):
    return A @ A.T + ss.eye(4, dtype=A.dtype, device=A.device)


def tetrahedron(D):
    return ss.mesh.Mesh(D[:, :3], [[0, 1, 2], [0, 3, 1], [1, 3, 2], [0, 2, 3]])


# A and B are sparse, D is dense, and i is an index that repeats.
ONE_OPERAND = """
    A.to_dense(); A.tocoo(); A.tocsr(); A.tocsc(); A.T; A.float(); A.eliminate_zeros(); A.indices(); A.nonzero()
    A.exp(); (A + 1).sum(0); A.sum(1); A.sum(); A.mean(0); (A + 1).prod(1); A.amax(0); A.min(1)[0]; A.argmax(); A.var(0)
    A.norm(dim=1); A.logsumexp(0); A.any(1); A.count_nonzero(0); A.topk(2)[0]; A.softmax(1); torch.sparse.softmax(A, 0)
    A[1]; A[1:, ::2]; A[[0, 2, 2]]; A[:, [1, 1]]; A[[0, 0], [1, 1]]; A[None].expand(2, 4, 4).sum(1); A.diagonal()
    A.trace(); A.tril(); A.reshape(2, 8); A.flip(0); A.roll(1, 1); A.repeat(2, 1); A.repeat_interleave(2, 0)
    A.split(3, 1)[0]; F.pad(A, (1, 2)); A[0].diag(); assigned(A, (0, slice(None)), 2); A.clone().fill_diagonal_(1)
    (A > 0).amax(1); (A > 0).amin(0); (A > 0).max(1)[0]; (A <= 0).amax(); (A > 0).all(0); (A > 0) @ (A > 0)
    ss.coo_tensor(A.indices() // 2, A.values() > 0, (2, 2), reduce='amax')
    A.keep(A > 0); A.keep_topk(2); A.keep_topk(1, 0); ss.Assembler(A.indices().flip(1) // 2, (2, 2))(A.values())
    A @ A; torch.einsum('ij,jk,ki->', A, A, A); torch.einsum('ii->i', A); torch.stack([A, A]) @ A
"""
TWO_OPERANDS = """
    A + B; A * B; A @ B; A + D; A * D; D * A; A / D[0]; A @ D; D @ A; A @ D[0]; A == B; torch.maximum(A, B)
    torch.cat([A, B]); torch.block_diag(A, B); torch.kron(A, B); torch.addmm(D, A, A); torch.addcmul(A, A, D)
    F.linear(D, A); D.sparse_mask(A); A.masked_fill(D > 0, 0); torch.where(A > 0, A, B); A.clone().add_(B)
    A.with_values(D.flatten()[:A.nnz]); torch.sparse.mm(A, D, 'amax'); torch.sparse.mm(A, D, 'mean')
    torch.sparse.sampled_addmm(A, D, D); torch.einsum('ij,ik,jk->ij', A, D, D); torch.einsum('ij,jk,ki->', A, B, A)
    torch.einsum('ijk,jr,kr->ir', A[:, :, None] * A, D, D); F.mse_loss(A, B); A.index_add(0, i.to(A.device), B[:3])
    A.scatter(0, i[None].to(A.device), D); A.index_put((i.to(A.device),), D[:3], accumulate=True)
    ss.matmul(A, D, semiring='max_times'); ss.matmul(A, B, semiring='max_times', topk=2); ss.matmul(D, A, topk=2)
    ss.matmul(A, D, semiring='log').exp(); ss.matmul(A, B[0], semiring='max_plus').exp(); (A > 0) @ (D > 0); A @ B[0]
    ss.einsum('ij,ik,jk->ij', A, D, D, semiring='max_times'); F.scaled_dot_product_attention(D, D, D, A > 0)
"""
HIGHER_LAYERS = """
    ss.linalg.cg(definite(A), D[0]); ss.linalg.bicgstab(definite(A), D[0]); ss.linalg.gmres(definite(A), D[0])
    ss.linalg.solve(definite(A), D); ss.linalg.eigsh(definite(A), 1)[0]; tetrahedron(D).laplacian()
    tetrahedron(D).mass(); tetrahedron(D).adjacency(); ss.linalg.svds(A, 1)[1]; torch.lobpcg(definite(A))[0]
"""
INDEXED = """
    A[i]; A[:, i]; A[i, i]; A.index_select(1, i); A.gather(0, i[None]); A.take(i); A.index_fill(0, i, 1)
    assigned(A, (i, i), 1); A.scatter_add(0, i[None], D); A.index_put((i, i), D[0, :3], accumulate=True)
"""


def listed(*tables):
    return [code.strip() for table in tables for line in table.strip().splitlines() for code in line.split(";")]


@pytest.fixture
def target(request):
    return torch.empty(0, device=request.config.option.device).device


def operands(format):
    return {
        "A": sparse(4, 4, format=format),
        "B": sparse(4, 4, format=format),
        "D": dense(4, 4),
        "i": torch.tensor([2, 0, 2]),
    }


def with_gradients(code, given, device):
    given = {name: x.detach().to(device).requires_grad_(x.is_floating_point()) for name, x in given.items()}
    result = eval(code, globals(), given)
    leaves = [given[name] for name in "ABD"] if result.requires_grad else []
    gradients = torch.autograd.grad(result.to_dense().sin().sum(), leaves, allow_unused=True) if leaves else ()
    found = [x for x in (result, *gradients) if x is not None]
    assert {x.device for x in found} == {device}
    return [x.detach().cpu().to_dense() for x in found]


@pytest.mark.parametrize(
    ("code", "format"), [*zip(listed(ONE_OPERAND, TWO_OPERANDS, INDEXED, HIGHER_LAYERS), itertools.cycle(FORMATS))]
)
def test_results_and_gradients_equal_the_hosts(code, format, target, monkeypatch):
    monkeypatch.setattr(ss._kernels, "forced", "portable")
    given = operands(format)
    expected = with_gradients(code, given, torch.device("cpu"))
    monkeypatch.undo()
    assert_close(with_gradients(code, given, target), expected, equal_nan=True)


@pytest.mark.parametrize("code", listed(TWO_OPERANDS))
@pytest.mark.parametrize("moved", ["A", "BD"])
def test_operands_on_two_devices_raise_and_name_both(code, moved, target):
    given = {name: x.to(target) if name in moved else x for name, x in operands("csr").items()}
    with pytest.raises((RuntimeError, ValueError), match=f"cpu.*{target}|{target}.*cpu"):
        eval(code, globals(), given)


@pytest.mark.parametrize("code", [*listed(INDEXED), "ss.coo_tensor((i, i), D[0, :3], (4, 4))"])
@pytest.mark.parametrize("bad", [16, -17])
def test_bad_indices_raise_before_a_kernel_sees_them(code, bad, target):
    given = {name: x.to(target) for name, x in (operands("csr") | {"i": torch.tensor([0, bad, 1])}).items()}
    with pytest.raises((IndexError, RuntimeError), match=r"out of (range|bounds)|negative index"):
        eval(code, globals(), given)


def test_constructors_take_a_device(target):
    A = sparse(4, 4, format="csr")
    made = [
        ss.zeros((3, 3), device=target),
        ss.eye(3, device=target),
        ss.random((9, 9), density=0.5, device=target),
        ss.diags([[1.0, 2.0]], offsets=[1], device=target),
        ss.block_array([[A.to(target), None], [None, A.to(target)]]),
        ss.asarray(A.to_scipy(), device=target),
        ss.asarray(A.to_dense().to(target)),
        ss.coo_tensor([[0, 0], [1, 1]], [1.0, 2.0], device=target),
        ss.csr_tensor(A.crow_indices(), A.col_indices(), A.values(), A.shape, device=target),
    ]
    assert {x.device for B in made for x in (B, B.values(), B.indices())} == {target}


def test_constructors_follow_the_default_device(target):
    with target:
        made = [ss.asarray([[1.0, 0]]), ss.eye(2), ss.random((3, 3), density=0.9), ss.coo_tensor([[0]], [1.0])]
        on_host = ss.random((3, 3), density=0.9, device="cpu")
    assert {A.device for A in made} == {target}
    assert on_host.indices().is_cpu


def test_a_move_takes_pattern_values_and_fill(format, target):
    A = sparse(4, 4, format=format, fill=2)
    moved = A.to(target, non_blocking=True)
    assert moved.indices().device == moved.values().device == target
    assert_close(moved.cpu(), A)


def test_a_module_moves_and_trains(target):
    layer = ss.nn.SparseLinear(sparse(3, 4, format="csr")).to(target)
    X, optimizer = dense(5, 4).to(target), torch.optim.SGD(layer.parameters(), lr=0.01)
    (before := layer(X).square().sum()).backward()
    optimizer.step()
    assert layer(X).square().sum() < before


def test_random_operations(target):
    A = (sparse(4, 4, density=1).abs()).to(target)
    assert F.dropout(A).device == A.multinomial(2, True).device == torch.rand_like(A).device == target


def test_a_sparse_product_is_formed_in_slabs(target, monkeypatch):
    """8,000 multiplications, of which a slab and one row's are held at once."""
    A, held, times = sparse(20, 20, format="csr", density=1), [], spgemm.times
    monkeypatch.setattr(spgemm, "SLAB", 1000)
    monkeypatch.setattr(spgemm, "times", lambda a, *rest: held.append(len(a)) or times(a, *rest))
    assert_close((A.to(target) @ A.to(target)).cpu().to_dense(), A.to_dense() @ A.to_dense())
    assert sum(held) == 8000
    assert max(held) <= 1400
