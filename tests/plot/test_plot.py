import io
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
import torch

import sparsum as ss

matplotlib = pytest.importorskip("matplotlib")
matplotlib.use("agg")
plt = pytest.importorskip("matplotlib.pyplot")
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

CORNERS = torch.tensor([[0.0, 0, 0], [2, 0, 0], [2, 0, 2], [0, 0, 2], [1, 2, 1]])
FACES = [[0, 1, 2, 3], [1, 0, 4], [2, 1, 4], [3, 2, 4], [0, 3, 4]]
PYRAMID = ss.mesh.Mesh(CORNERS, FACES)
PICTURES = {
    "spy": lambda **options: ss.plot.spy(torch.eye(3), **options),
    "graph": lambda **options: ss.plot.graph(torch.ones(3, 3), **options),
    "mesh": lambda **options: ss.plot.mesh(PYRAMID, **options),
}


@pytest.fixture(autouse=True)
def closed_figures():
    yield
    plt.close("all")


def pixels(ax):
    ax.figure.canvas.draw()
    return np.array(ax.figure.canvas.buffer_rgba())[..., :3].astype(int)


def blue(ax):
    image = pixels(ax)
    return image[..., 2] - image[..., 0] > 25


def counts(ax):
    return ax.images[0].get_array().filled(0)


def test_importing_sparsum_imports_no_drawing_library():
    code = "import sys, sparsum; sparsum.plot.spy; assert not {'matplotlib', 'networkx'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(("picture", "library"), [*((name, "matplotlib") for name in PICTURES), ("graph", "networkx")])
def test_a_missing_library_names_the_extra(picture, library, monkeypatch):
    for name in [library, *(name for name in sys.modules if name.startswith(f"{library}."))]:
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ImportError, match=r'pip install "\.\[plot\]"'):
        PICTURES[picture]()


@pytest.mark.parametrize("picture", PICTURES)
def test_given_axes_are_used_and_must_be_of_the_right_kind(picture):
    flat, solid = (plt.figure().add_subplot(projection=projection) for projection in (None, "3d"))
    right, wrong = (solid, flat) if picture == "mesh" else (flat, solid)
    assert PICTURES[picture](ax=right) is right
    assert blue(right).any()
    assert len(plt.get_fignums()) == 2
    with pytest.raises(TypeError, match="add_subplot"):
        PICTURES[picture](ax=wrong)


@pytest.mark.parametrize("picture", PICTURES)
def test_text_is_drawn_as_typed(picture):
    drawn = {"$x^$": "$x^$", r"_a\$ <b>&é": r"_a\$ <b>&é", "a\0\x1b\t\udcff": r"a\x00\x1b\t\udcff"}
    labels = {"labels": list(drawn)} if picture == "graph" else {}
    ax = PICTURES[picture](title=" ".join(drawn), **labels)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        ax.figure.savefig(svg := io.BytesIO(), format="svg")
    texts = set(ElementTree.fromstring(svg.getvalue()).itertext())
    assert {" ".join(drawn.values()), *(drawn.values() if labels else ())} <= texts


@pytest.mark.parametrize("shape", [(3, 3), (2000, 10)])
def test_a_long_title_stays_inside_the_figure(shape):
    ax = ss.plot.spy(torch.ones(shape), title="long_name_" * 15)
    ax.figure.canvas.draw()
    title = ax.title.get_window_extent()
    assert 0 <= title.x0 < title.x1 <= ax.figure.bbox.width
    assert ax.get_title().replace("\n", "") == "long_name_" * 15


def test_spy_shows_each_stored_cell_of_a_small_matrix(format):
    stored = torch.rand(7, 12) < 0.3
    A = ss.asarray(stored.float(), format=format).requires_grad_()
    ax = ss.plot.spy(A * 0 + 2)
    assert np.array_equal(counts(ax), stored)
    assert ax.get_xlabel() == f"{A.nnz} stored in 7 x 12, the rest 2.0"


@pytest.mark.parametrize("shape", [(9,), (4, 5, 6), (3, 4, 2, 2), (0,), (0, 0), (0, 4), (4, 0), (3, 3, 0)])
def test_spy_projects_other_ranks_and_draws_empty_shapes(shape):
    stored = torch.rand(shape) < 0.5
    ax = ss.plot.spy(stored)
    assert blue(ax).any() == stored.any()
    if stored.numel():
        assert np.array_equal(counts(ax), stored[None] if len(shape) == 1 else stored.reshape(*shape[:2], -1).sum(2))


def test_spy_counts_the_entries_of_each_block(format):
    stored = torch.rand(1001, 703) < 0.05
    ax = ss.plot.spy(ss.asarray(stored, format=format))
    _, right, bottom, _ = ax.images[0].get_extent()
    block = round((bottom + 0.5) / counts(ax).shape[0]), round((right + 0.5) / counts(ax).shape[1])
    assert min(block) > 1
    expected = torch.nn.functional.avg_pool2d(stored[None].float(), block, ceil_mode=True, divisor_override=1)
    assert np.array_equal(counts(ax), expected[0])


@pytest.mark.parametrize("shape", [(10**9, 10**9), (2, 2**61), (2**62, 1), (1001, 100_003)])
def test_spy_shows_lone_entries_where_they_are(shape):
    places = [(0, 0), (shape[0] // 2, shape[1] // 3), (shape[0] - 1, shape[1] - 1)]
    ax = ss.plot.spy(ss.coo_tensor(torch.tensor(places).T, torch.ones(3), shape))
    image = blue(ax)[::-1]
    assert counts(ax).sum() == 3
    for row, column in places:
        x, y = ax.transData.transform((float(column), float(row))).round().astype(int)
        assert image[y - 3 : y + 4, x - 3 : x + 4].sum() >= 9


def test_spy_loses_no_block_between_pixels():
    ax = ss.plot.spy(ss.eye(5000))
    image = blue(ax)[:, : int(ax.bbox.x1)]
    for inked in (image.any(0), image.any(1)):
        assert (np.diff(np.flatnonzero(inked)) == 1).all()
        assert inked.sum() >= len(counts(ax))


def test_graph_joins_the_right_nodes_and_repeats(format):
    A = ss.asarray(PYRAMID.adjacency() * -3 + ss.eye(5), format=format)
    ax = ss.plot.graph(A)
    lines, nodes = ax.collections
    number = {tuple(point): node for node, point in enumerate(nodes.get_offsets().tolist())}
    edges = [[number[tuple(end)] for end in line] for line in lines.get_segments()]
    assert edges == PYRAMID.adjacency().to_dense().triu().nonzero().tolist()
    assert np.array_equal(pixels(ax), pixels(ss.plot.graph(A)))


def test_graph_takes_a_tensor_of_labels():
    assert [text.get_text() for text in ss.plot.graph(ss.eye(2), labels=torch.tensor([7, 3])).texts] == ["7", "3"]


def test_graph_draws_an_arrow_for_each_directed_edge():
    assert len(ss.plot.graph(torch.ones(4, 4).triu()).patches) == 6


@pytest.mark.parametrize("nodes", [0, 1, 2, 30])
def test_graph_draws_nodes_without_edges(nodes):
    ax = ss.plot.graph(ss.zeros((nodes, nodes)))
    assert len(np.unique(ax.collections[-1].get_offsets(), axis=0)) == nodes
    assert blue(ax).any() == (nodes > 0)


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e-12, 0), (1, 1e9)])
def test_mesh_has_equal_scales(scale, shift):
    rectangle = torch.tensor([[0, 0], [4, 0], [4, 1], [0, 1]]).double() * scale + shift
    image = blue(ss.plot.mesh(ss.mesh.Mesh(rectangle, [[0, 1, 2, 3]])))
    assert image.any(0).sum() / image.any(1).sum() == pytest.approx(4, rel=0.05)


def test_mesh_is_shaded_and_can_stand_on_any_axis():
    ax = ss.plot.mesh(PYRAMID)
    image = pixels(ax)
    assert len(np.unique(ax.collections[0].get_facecolor(), axis=0)) == 5
    for up, order in {"z": [2, 0, 1], "x": [1, 2, 0]}.items():
        assert np.array_equal(pixels(ss.plot.mesh(ss.mesh.Mesh(CORNERS[:, order], FACES), up=up)), image)


def test_mesh_colours_a_face_by_the_mean_at_its_corners():
    vertices = torch.tensor([[0.0, 0], [1, 0], [1, 1], [0, 1], [2, 0], [2, 1]], requires_grad=True)
    values = torch.tensor([0, 1, 1, 0, 4, torch.inf], requires_grad=True)
    ax = ss.plot.mesh(ss.mesh.Mesh(vertices, [[0, 1, 2, 3], [1, 4, 2], [4, 5, 2]]), values)
    pixels(ax)
    expected = [*matplotlib.colormaps["viridis"]([0.5 / 4, 2 / 4]), (0.7, 0.7, 0.7, 1)]
    assert np.allclose(np.unique(ax.collections[0].get_facecolor(), axis=0), np.unique(expected, axis=0))
    assert ax.figure.axes[1].get_ylim() == (0, 4)


@pytest.mark.parametrize("faces", [[], [[0, 0, 0], [1], [2, 3], [0, 1, 4]]])
@pytest.mark.parametrize("values", [None, [1] * 5, [np.nan] * 5, np.arange(5)[::-1], ss.asarray([0, 0, 1, 0, 2])])
def test_mesh_draws_degenerate_input(faces, values):
    ax = ss.plot.mesh(ss.mesh.Mesh(CORNERS, faces), values)
    assert (pixels(ax)[:, : int(ax.bbox.x1)] < 250).any()


def test_mesh_draws_nothing_for_no_vertices():
    assert (pixels(ss.plot.mesh(ss.mesh.Mesh(torch.empty(0, 3), []))) == 255).all()


def test_mesh_splits_polygons_rather_than_pad_all_to_a_huge_one():
    angles = torch.linspace(0, 2 * torch.pi, 4001)[:-1]
    disc = ss.mesh.Mesh(torch.stack([angles.cos(), angles.sin()], 1), [range(4000), *[[0, 1, 2]] * 3000])
    ax = ss.plot.mesh(disc)
    image = blue(ax)
    assert len(ax.collections[0].get_paths()) == 3998 + 3000
    assert image.sum() / image.any(0).sum() ** 2 == pytest.approx(np.pi / 4, rel=0.02)


@pytest.mark.parametrize(
    ("draw", "error", "message"),
    [
        (lambda: ss.plot.spy(torch.tensor(1.0)), ValueError, "scalar"),
        (lambda: ss.plot.graph(torch.ones(2, 3)), ValueError, "square.*spy"),
        (lambda: ss.plot.graph(ss.eye(3001)), ValueError, "3,000 nodes.*3,001.*spy"),
        (lambda: ss.plot.graph(torch.ones(500, 500)), ValueError, "200,000 entries.*250,000.*spy"),
        (lambda: ss.plot.graph(ss.eye(2) + 1), ValueError, "fill_value 0"),
        (lambda: ss.plot.graph(ss.eye(2), labels=["a"]), ValueError, "2 nodes, not 1"),
        (lambda: ss.plot.mesh(ss.eye(2)), TypeError, "Mesh, not SparseTensor"),
        (lambda: ss.plot.mesh(PYRAMID, torch.ones(4)), ValueError, r"\(5,\), not \(4,\)"),
        (lambda: ss.plot.mesh(PYRAMID, torch.ones(5) * 1j), TypeError, "real"),
        (lambda: ss.plot.mesh(PYRAMID, up="w"), ValueError, "up must be"),
        (lambda: ss.plot.mesh(ss.mesh.Mesh(CORNERS.log(), FACES)), ValueError, "vertex 0.*finite"),
    ],
)
def test_bad_input_is_refused_before_a_figure_opens(draw, error, message):
    with pytest.raises(error, match=message):
        draw()
    assert not plt.get_fignums()
