"""An adjacency matrix as nodes and edges."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from sparsum._ops.create.construct import asarray
from sparsum.plot._canvas import PLAIN, plain, require, titled_axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_NODES = 3_000  # Each step of the layout visits every pair of nodes.
_MAX_ENTRIES = 200_000  # More lines than this only ink the picture solid.
_PAIR_VISITS = 100_000_000  # What the layout may spend on steps past the fewest, which untangle mid-sized graphs.
_FEWEST_STEPS, _MOST_STEPS = 50, 500
_ARROWS_UP_TO = 300  # Each arrow is an artist of its own, and more heads than this cannot be told apart.


def graph(
    A: Any, *, ax: "Axes | None" = None, title: str | None = None, labels: Sequence[object] | Tensor | None = None
) -> "Axes":
    """Draw a square matrix as a graph in a spring layout, and return the axes.

    Each stored entry off the diagonal is an edge, whatever its value. The same matrix gives the same picture.

    Args:
        A: Anything that `asarray` takes, with at most 3,000 rows and 200,000 entries.
        ax: The axes to draw on. By default, those of a new figure.
        title: Plain text.
        labels: One for each node, drawn beside it as plain text.
    """
    collections, networkx = require("matplotlib.collections"), require("networkx")
    A = asarray(A)
    if A.ndim != 2 or A.shape[0] != A.shape[1]:
        raise ValueError(f"a graph needs a square matrix, not shape {tuple(A.shape)}: spy draws any shape")
    nodes = A.shape[0]
    if nodes > _MAX_NODES or A.nnz > _MAX_ENTRIES:
        raise ValueError(
            f"graph draws at most {_MAX_NODES:,} nodes and {_MAX_ENTRIES:,} entries, "
            f"but this one has {nodes:,} and {A.nnz:,}: spy draws any size"
        )
    if A.fill_value != 0:
        raise ValueError(f"a graph needs fill_value 0, not {A.fill_value}: pass A.with_values(A.values())")
    if labels is not None and len(labels) != nodes:
        raise ValueError(f"labels must have one item for each of the {nodes:,} nodes, not {len(labels):,}")
    ax = titled_axes(ax, title)

    arcs = A.tocoo().indices().numpy(force=True).T
    arcs = arcs[arcs[:, 0] != arcs[:, 1]]
    edges = np.unique(np.sort(arcs, axis=1), axis=0)
    network = networkx.empty_graph(nodes)
    network.add_edges_from(edges.tolist())
    steps = min(max(_PAIR_VISITS // max(nodes, 1) ** 2, _FEWEST_STEPS), _MOST_STEPS)
    # The energy method keeps separate components near each other.
    layout = networkx.spring_layout(network, iterations=steps, seed=0, method="energy")
    points = np.array([layout[node] for node in range(nodes)]).reshape(nodes, 2)

    degrees = np.bincount(edges.ravel(), minlength=nodes)
    areas = np.clip(4000 / max(nodes, 1), 3, 100) * np.sqrt((degrees + 1) / (2 * len(edges) / max(nodes, 1) + 1))
    thickness = float(np.clip(25 / np.sqrt(len(edges) + 1), 0.2, 1.2))
    is_directed = len(arcs) != 2 * len(edges)
    if is_directed and len(arcs) <= _ARROWS_UP_TO:
        _draw_arrows(ax, points, arcs, np.sqrt(areas) / 2, thickness)
    else:
        ax.add_collection(collections.LineCollection(points[edges], colors="0.45", alpha=0.6, linewidths=thickness))
    ax.scatter(
        points[:, 0], points[:, 1], s=areas, color="#2171b5", edgecolors="white", linewidths=thickness / 2, zorder=3
    )
    names = labels.tolist() if isinstance(labels, Tensor) else labels
    for node, label in enumerate(() if names is None else names):
        above = (0, np.sqrt(areas[node]) / 2 + 2)
        ax.annotate(plain(label), points[node], above, textcoords="offset points", ha="center", size=8, **PLAIN)
    ax.set_aspect("equal", adjustable="datalim")
    ax.set_axis_off()
    return ax


def _draw_arrows(ax: "Axes", points: NDArray[Any], arcs: NDArray[Any], radii: NDArray[Any], thickness: float) -> None:
    arrow = require("matplotlib.patches").FancyArrowPatch
    style = {"arrowstyle": "-|>", "mutation_scale": 9, "color": "0.6", "linewidth": thickness}
    for tail, head in arcs:
        ax.add_patch(arrow(points[tail], points[head], shrinkB=radii[head], **style))
