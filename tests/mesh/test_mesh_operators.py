"""The cotangent Laplacian, the lumped mass matrix and the gradient."""

import copy
import gc
import math
import pickle
import weakref

import pytest
import torch
from scipy.spatial import ConvexHull

import sparsum as ss
from sparsum.mesh import Mesh

FACES = [[0, 1, 2, 3], [1, 4, 2], [4, 5, 2]]
POINTS = torch.tensor(
    [[0, 0, 0], [1.5, 0, 0.1], [1, 1, 0], [0, 1, 0.3], [2, 0.8, -0.25], [1.2, 2, 0.5], [9, 9, 9]], dtype=torch.float64
)
operators = pytest.mark.parametrize("operator", [Mesh.laplacian, Mesh.mass, Mesh.gradient])


def sphere(n):
    k = torch.arange(n, dtype=torch.float64)
    z, turn = 1 - (2 * k + 1) / n, k * math.pi * (3 - math.sqrt(5))
    points = torch.stack([(1 - z * z).sqrt() * turn.cos(), (1 - z * z).sqrt() * turn.sin(), z], 1)
    return Mesh(points, ConvexHull(points.numpy()).simplices)


def finite_elements(points, triangles):
    """Stiffness and lumped mass from the gradients of the hat functions, with no cotangent."""
    L, M = (torch.zeros(len(points), len(points), dtype=points.dtype) for _ in range(2))
    hats = torch.tensor([[-1, 1, 0], [-1, 0, 1]], dtype=points.dtype)
    for face in torch.tensor(triangles):
        gram = hats @ points[face] @ (hats @ points[face]).T
        area = gram.det().sqrt() / 2
        L[face[:, None], face] += area * hats.T @ gram.inverse() @ hats
        M[face, face] += area / 3
    return L, M


@pytest.mark.host
@pytest.mark.parametrize("dims", [2, 3])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_values(dims, dtype):
    points, triangles = POINTS[:, :dims].to(dtype), [[0, 1, 2], [0, 2, 3], *FACES[1:]]
    mesh = Mesh(points, triangles)
    for found, expected in zip(
        [mesh.laplacian(), mesh.mass()], finite_elements(points.double(), triangles), strict=True
    ):
        assert found.format == "csr"
        torch.testing.assert_close(found.to_dense(), expected.to(dtype))
    torch.testing.assert_close(Mesh(points, FACES).laplacian().to_dense(), mesh.laplacian().to_dense())


@pytest.mark.parametrize("dims", [2, 3])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16])
def test_the_gradient_is_the_slope_on_each_triangle(dims, dtype, device):
    """A triangle that repeats a vertex keeps its rows, so that the later ones keep their numbers."""
    points = POINTS[:, :dims].to(device, dtype)
    G = Mesh(points, [FACES[0], [3, 4], [1, 1, 2], *FACES[1:]]).gradient()
    expected = torch.zeros(5, dims, 7, dtype=torch.float64)
    hats = torch.tensor([[-1, 1, 0], [-1, 0, 1]], dtype=torch.float64)
    for number, face in {0: [0, 1, 2], 1: [0, 2, 3], 3: FACES[1], 4: FACES[2]}.items():
        expected[number][:, face] = (hats @ points[face].double()).pinverse() @ hats
    assert G.format == "csr"
    torch.testing.assert_close(G.to_dense(), expected.flatten(0, 1).to(dtype))


@pytest.mark.host
@pytest.mark.parametrize("dims", [2, 3])
def test_the_laplacian_is_the_divergence_of_the_gradient(dims):
    mesh = Mesh(POINTS[:, :dims], [*FACES, [0, 0, 1]])
    triangles = torch.tensor([[0, 1, 2], [0, 2, 3], *FACES[1:], [0, 0, 1]])
    a, b, c = torch.nn.functional.pad(mesh.vertices, (0, 3 - dims))[triangles].unbind(1)
    G, areas = mesh.gradient(), torch.linalg.cross(b - a, c - a).norm(dim=1) / 2
    found = G.T @ (areas.repeat_interleave(dims)[:, None] * G)
    torch.testing.assert_close(found.to_dense(), mesh.laplacian().to_dense())


def test_a_concave_polygon_shares_its_true_area():
    corners = [[2.0, 0], [2, 1], [1, 1], [1, 2], [0, 2], [0, 0]]
    torch.testing.assert_close(Mesh(corners, [range(6)]).mass().values(), torch.full((6,), 0.5))


@pytest.mark.host
def test_the_spectrum_of_a_sphere():
    mesh = sphere(1000)
    L, scale = mesh.laplacian().to_dense(), mesh.mass().values().rsqrt()
    assert torch.equal(L, L.T)
    expected = torch.tensor([n * (n + 1.0) for n in range(4) for _ in range(2 * n + 1)], dtype=torch.float64)
    torch.testing.assert_close(torch.linalg.eigvalsh(scale[:, None] * L * scale)[:16], expected, rtol=0.02, atol=1e-9)


@pytest.mark.host
@operators
@pytest.mark.parametrize("dims", [2, 3])
def test_gradients(operator, dims):
    def values(points):
        return operator(Mesh(points, FACES)).values()

    points = POINTS[:, :dims].clone().requires_grad_()
    assert torch.autograd.gradcheck(values, points, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(values, points)


@pytest.mark.host
@operators
def test_torch_func_and_inference_mode_leave_the_cache_usable(operator):
    def loss(points):
        return operator(Mesh(points, mesh.faces)).values().square().sum()

    with torch.inference_mode():
        mesh = Mesh(POINTS, [[0, 1, 6], [6, 1, 2]])
        mesh.mass()
    found, points = torch.func.grad(loss)(POINTS), POINTS.clone().requires_grad_()
    torch.testing.assert_close(found, torch.autograd.grad(loss(points), points)[0])


@pytest.mark.host
@operators
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize(
    "face", [[0, 0, 1], [0, 7, 1], [0, 7, 8], [0, 9, 10], [0, 9, 10, 6], [0, 1, 5, 1], [3], [3, 4]]
)
def test_a_face_of_zero_area_adds_nothing(operator, dtype, face):
    extra = torch.tensor([[0, 0, 0], [0, 0, 0], [0.1, 0.1, 0.1], [0.7, 0.7, 0.7]], dtype=torch.float64)
    points = torch.cat([POINTS, extra]).to(dtype).requires_grad_()

    def derivatives(faces):
        dense = operator(Mesh(points, faces)).to_dense()
        assert not dense[12:].any()
        dense = dense[:12]  # all of L and M, and the rows of G that belong to FACES
        (gradient,) = torch.autograd.grad((dense + 1).square().sum(), points, create_graph=True)
        return dense, gradient, torch.autograd.grad(gradient.square().sum(), points)[0]

    torch.testing.assert_close(derivatives([*FACES, face]), derivatives(FACES))


def test_points_that_are_in_line_but_for_rounding():
    points = torch.tensor([[0.1], [0.4], [1.7]], dtype=torch.float64) * torch.tensor([0.3, 0.7, 1.1])
    assert not Mesh(points, [[0, 1, 2]]).laplacian().values().any()


@pytest.mark.host
@pytest.mark.parametrize("scale", [1e-15, 1e15])
def test_any_unit_of_length(scale):
    mesh, scaled = Mesh(POINTS.float(), FACES), Mesh((POINTS * scale).float(), FACES)
    torch.testing.assert_close(scaled.laplacian().values(), mesh.laplacian().values())
    torch.testing.assert_close(scaled.mass().values() / scale**2, mesh.mass().values())
    torch.testing.assert_close(scaled.gradient().values() * scale, mesh.gradient().values())


@operators
def test_a_nan_vertex_is_not_hidden(operator):
    assert operator(Mesh([[0, 0], [1, 0], [0, math.nan]], [[0, 1, 2]])).values().isnan().all()


@operators
@pytest.mark.parametrize("n", [0, 3])
def test_no_faces(operator, n):
    assert torch.equal(
        operator(Mesh(torch.ones(n, 3), [])).to_dense(), torch.zeros(0 if operator is Mesh.gradient else n, n)
    )


@pytest.mark.host
@operators
def test_the_pattern_is_reused_and_the_values_are_not(operator):
    mesh = Mesh(torch.nn.Parameter(POINTS.clone()), FACES)
    first = operator(mesh)
    first.values().square().sum().backward()
    torch.optim.SGD([mesh.vertices], lr=0.01).step()
    results = [operator(mesh), operator(Mesh(POINTS.square(), mesh.faces))]
    mesh.vertices = POINTS.exp()
    for later in [*results, operator(mesh), operator(copy.deepcopy(mesh)), operator(pickle.loads(pickle.dumps(mesh)))]:
        assert later._pattern is first._pattern
        assert not torch.allclose(later.values(), first.values())
    with pytest.raises(ValueError, match="has 7 vertices, not 6"):
        mesh.vertices = POINTS[:6]


@pytest.mark.host
def test_only_equal_faces_share_a_topology_and_it_dies_with_them():
    meshes = [Mesh(POINTS, [range(6)]), Mesh(POINTS, [range(3), range(3, 6)]), Mesh(POINTS[:6], [range(6)])]
    assert [mesh.laplacian().nnz for mesh in meshes] == [25, 19, 24]
    topology = weakref.ref(meshes.pop()._topology)
    gc.collect()
    assert topology() is None


def test_a_mesh_too_large_to_densify():
    n = 400
    points = torch.cartesian_prod(*[torch.arange(n, dtype=torch.float64)] * 2).requires_grad_()
    first = torch.arange(n * n).view(n, n)[:-1, :-1].reshape(-1, 1)
    mesh = ss.mesh.Mesh(points, first + torch.tensor([0, n, n + 1, 1]))
    area, energy = mesh.mass().sum(), (points * (mesh.laplacian() @ points)).sum() / 2
    slopes = (mesh.gradient() @ (points @ points.new_tensor([2, -3]))).view(2 * (n - 1) ** 2, 2)
    torch.testing.assert_close(slopes, points.new_tensor([2, -3]).expand_as(slopes))
    assert len(mesh.boundary()) == 4 * (n - 1)
    assert area.item() == pytest.approx((n - 1) ** 2)
    torch.testing.assert_close(energy, area)
    torch.testing.assert_close(torch.autograd.grad(energy, points), torch.autograd.grad(area, points))
