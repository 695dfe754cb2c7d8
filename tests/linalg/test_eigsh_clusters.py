"""Gradients through repeated eigenvalues. The oracle is a central difference of dense eigh, which clusters spare."""

import functools
import math

import pytest
import torch
from scipy.spatial import ConvexHull
from systems import bar, free_body, penalised, poisson
from torch.linalg import LinAlgError
from torch.testing import assert_close

import sparsum as ss
from sparsum.linalg import eigsh

pytestmark = pytest.mark.host

STEP = 1e-6
OF_SPANS = {
    "heat-kernel signature": lambda w, V: (V[3].abs().square() * (-0.3 * w).exp()).sum(),
    "projection": lambda w, V: (V[1] + V[7]).abs().square().sum() + w.square().sum(),
    "values": lambda w, V: w.logsumexp(0),
}
OF_THE_SPHERES_SPANS = OF_SPANS | {
    "several times": lambda w, V: (V[:3].square() * (-w * w.new_tensor([[0.1], [0.5], [1]])).exp()).sum(),
    "one cluster": lambda w, V: (V[0, 1:4] @ V[5, 1:4]).square(),
    "variance": lambda w, V: w[1:4].var(),
}


@functools.cache
def sphere():
    """An icosahedron, divided once. Its lowest eigenvalues come once, three times and five times."""
    golden = (1 + math.sqrt(5)) / 2
    rectangle = torch.tensor([[0, a, b] for a in (1, -1) for b in (golden, -golden)], dtype=torch.float64)
    corners = torch.cat([rectangle.roll(i, 1) for i in range(3)])
    edges = (torch.cdist(corners, corners) < 2.1).triu(1).nonzero()
    points = torch.nn.functional.normalize(torch.cat([corners, corners[edges].sum(1)]))
    return points, ConvexHull(points).simplices


def operators(points):
    mesh = ss.mesh.Mesh(points, sphere()[1])
    return mesh.laplacian(), mesh.mass()


def dense_pairs(A, M, k):
    roots = 1 if M is None else M.diagonal().rsqrt()[:, None]
    w, V = torch.linalg.eigh((A.to_dense() * roots).mH * roots)
    return w[:k], (V * roots)[:, :k]


def assert_true_slopes(build, start, k, losses, dtype=None, tolerance=1e-5):
    direction, x = torch.randn_like(start), start.to(dtype or start.dtype, copy=True).requires_grad_()
    A, M = build(x)
    pairs = eigsh(A, k, M=M, sigma=0)
    ahead, behind = (dense_pairs(*build(start + step * direction), k) for step in (STEP, -STEP))
    for name, loss in losses.items():
        (gradient,) = torch.autograd.grad(loss(*pairs), x, retain_graph=True)
        error = (gradient.conj() * direction).sum().real - (loss(*ahead) - loss(*behind)) / (2 * STEP)
        assert error.abs() <= tolerance * gradient.norm() + 1e-7, name


@pytest.mark.parametrize("jitter", [0, 1e-12, 1e-9, 1e-6, 1e-3])
def test_a_loss_of_spans_on_a_sphere(jitter):
    points = sphere()[0] + jitter * torch.randn_like(sphere()[0])
    assert_true_slopes(operators, points, 9, OF_THE_SPHERES_SPANS)
    assert_true_slopes(operators, points, 9, OF_SPANS, torch.float32, tolerance=1e-2)


@pytest.mark.parametrize(
    ("matrix", "k"),
    [
        (lambda: free_body(3), 6),
        (lambda: poisson(6, torch.complex128), 3),
        (lambda: ss.asarray(torch.eye(12, dtype=torch.float64) + 1), 11),
        (lambda: torch.block_diag(*[bar(3)] * 4), 12),
        (lambda: penalised(poisson(5), [0, 4, 20, 24], 1e3), 3),
    ],
)
def test_a_loss_of_spans_of_other_matrices(matrix, k):
    A = matrix()
    assert_true_slopes(lambda x: ((A.with_values(x) + A.with_values(x).mH) / 2, None), A.values(), k, OF_SPANS)


def test_a_penalty_has_the_gradient_of_the_unknowns_removal():
    links = poisson(5).values().requires_grad_()
    A, free = poisson(5).with_values(links), [i for i in range(25) if i != 12]
    w, V = eigsh(penalised(A, [12], 1e30), 3, sigma=0)
    for loss in OF_SPANS.values():
        found, expected = loss(w, V[free]), loss(*eigsh(A[free][:, free], 3, sigma=0))
        assert_close(*(torch.autograd.grad(x, links, retain_graph=True) for x in (found, expected)), rtol=0, atol=1e-5)


def test_the_sum_of_the_copies_has_a_second_derivative():
    A = poisson(4)
    values = A.values().clone().requires_grad_()

    def total(x):
        return eigsh((A.with_values(x) + A.with_values(x).T) / 2, 3, sigma=0)[0].sum()

    assert torch.autograd.gradgradcheck(total, values, fast_mode=True)


@pytest.mark.parametrize("jitter", [0, 1e-12])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("k", "loss", "message"),
    [
        (4, lambda w, V: V[0, 1] + V[5, 2] + V[9, 3], "one of its vectors"),
        (4, lambda w, V: w[1], "one copy"),
        (4, lambda w, V: 1e-20 * w[1], "one copy"),
        (4, lambda w, V: w[1] + V[3].square().sum(), "one copy|double"),
        (3, lambda w, V: w.sum(), "leaves out a copy"),
        (3, OF_SPANS["projection"], "leaves out a copy"),
    ],
)
def test_a_part_of_a_cluster_has_no_gradient(jitter, dtype, k, loss, message):
    L, M = operators((sphere()[0] + jitter * torch.randn_like(sphere()[0])).to(dtype).requires_grad_())
    with pytest.raises(LinAlgError, match=f"repeated.*({message})"):
        loss(*eigsh(L, k, M=M, sigma=0)).backward()


@pytest.mark.parametrize("split", [0, 1e-12, 1e-6])
def test_vectors_that_lie_along_the_axes(split):
    coupling = torch.zeros(2, dtype=torch.float64, requires_grad=True)
    diagonal, direction = coupling.new_tensor([1, 1 + split, 3]), coupling.new_tensor([1, 0, 1])
    V = eigsh(ss.coo_tensor([[0, 1, 2, 0, 2], [0, 1, 2, 2, 0]], torch.cat([diagonal, coupling])), 2, which="SA")[1]
    (direction @ V).square().sum().backward(retain_graph=True)
    assert_close(coupling.grad, coupling.new_tensor([-0.5, -0.5]), rtol=0, atol=1e-6)
    if not split:
        with pytest.raises(LinAlgError, match="one of its vectors"):
            (direction @ V[:, 0]).square().backward()


def test_copies_that_the_loss_leaves_alone_do_no_harm():
    assert_true_slopes(
        operators, sphere()[0], 6, {"first two spans": lambda w, V: OF_SPANS["projection"](w[:4], V[:, :4])}
    )


def test_small_eigenvalues_in_single_precision_are_no_copies():
    A = bar(6000, torch.float32).requires_grad_()
    w, V = eigsh(A, 2, sigma=0)
    w[0].backward()
    assert_close(A.grad.diagonal(), V[:, 0].square(), rtol=1e-5, atol=0)
