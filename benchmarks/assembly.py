"""`ss.Assembler` against SciPy's `coo_array(...).tocsr()`, on float64 triplets in element order."""

import numpy as np
import scipy.sparse
import scipy.spatial
import torch
from suite import report

import sparsum as ss
from sparsum._cli.timing import best_seconds

TRIPLETS = 4_000_000


def quadrilaterals(triplets):
    side = round((triplets / 16) ** 0.5)
    nodes = np.arange((side + 1) ** 2).reshape(side + 1, -1)
    return np.stack([nodes[:-1, :-1], nodes[1:, :-1], nodes[1:, 1:], nodes[:-1, 1:]], -1).reshape(-1, 4)


def triangles(triplets):
    """Delaunay's, of random points. Nodes and elements are numbered from left to right."""
    points = np.random.default_rng(0).random((triplets // 18, 2))
    elements = scipy.spatial.Delaunay(points[points[:, 0].argsort()]).simplices
    return elements[elements.min(1).argsort()]


def row(title, elements):
    corners, shape = elements.shape[1], (int(elements.max()) + 1,) * 2
    indices = tuple(x.ravel().astype(np.int32) for x in (elements.repeat(corners, 1), np.tile(elements, corners)))
    values, assemble = torch.rand(len(indices[0]), dtype=torch.float64), ss.Assembler(indices, shape)

    def with_scipy():
        return scipy.sparse.coo_array((values.numpy(), indices), shape).tocsr()

    np.testing.assert_allclose(assemble(values).values(), with_scipy().data)
    once, ours, theirs = best_seconds(
        lambda: ss.Assembler(indices, shape)(values), lambda: assemble(values), with_scipy
    )
    return [title, f"{len(values):,}", 1e3 * once, 1e3 * ours, theirs / ours]


if __name__ == "__main__":
    parser = report.parser(__doc__)
    parser.add_argument("--triplets", type=int, default=TRIPLETS)
    triplets = report.start(parser).triplets
    rows = [row(mesh.__name__.title(), mesh(triplets)) for mesh in (quadrilaterals, triangles)]
    print(report.table(["Elements", "Triplets", "Sorting and the first call, ms", "Each call, ms", "Ratio"], rows))
