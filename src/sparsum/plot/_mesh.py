"""A polygon mesh as a shaded surface."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from sparsum.mesh import Mesh
from sparsum.plot._canvas import add_colour_bar, require, titled_axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_UPRIGHT = {"x": [1, 2, 0], "y": [2, 0, 1], "z": [0, 1, 2]}  # Rotations, not reflections, that put an axis last.
_SURFACE = "#a8d0f5"
_NO_VALUE = "0.7"
_AMBIENT = 0.4  # The brightness of a face that the light only grazes.
_ELEVATION, _AZIMUTH = 20, 35
_LIGHT = np.array([0.82, 0.1, 0.56])  # A unit vector, above and to the left of the camera.
_MAX_PADDED_CORNERS = 10_000_000  # Matplotlib pads every polygon to the largest, at about 100 bytes a corner.


def mesh(
    mesh: Mesh,
    values: torch.Tensor | ArrayLike | None = None,
    *,
    ax: "Axes | None" = None,
    title: str | None = None,
    up: str = "y",
) -> "Axes":
    """Draw a mesh as a shaded surface with equal scales, and return the axes.

    Args:
        mesh: One with two coordinates a vertex is seen from above.
        values: A real number for each vertex. A face is coloured by the mean at its corners, or grey if that is not
            finite, and a colour bar is added.
        ax: The 3-D axes to draw on. By default, those of a new figure.
        title: Plain text.
        up: The mesh's axis that points up: "x", "y" or "z".
    """
    colors, art3d = require("matplotlib.colors"), require("mpl_toolkits.mplot3d.art3d")
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be a sparsum.mesh.Mesh, not {type(mesh).__name__}: spy draws a matrix")
    if up not in _UPRIGHT:
        raise ValueError(f'up must be "x", "y" or "z", not {up!r}')
    points = mesh.vertices.detach().cpu().double().numpy()
    if not (is_finite := np.isfinite(points).all(1)).all():
        raise ValueError(f"vertex {is_finite.argmin()} is at {points[is_finite.argmin()]}: coordinates must be finite")
    field = None if values is None else _vertex_values(values, len(points))
    axes: Any = titled_axes(ax, title, "3d")
    is_flat = points.shape[1] == 2
    points = np.pad(points, ((0, 0), (0, 1))) if is_flat else points[:, _UPRIGHT[up]]

    corners, sizes = mesh._corners.numpy(), mesh._sizes.numpy()
    if len(sizes) * sizes.max(initial=0) > max(_MAX_PADDED_CORNERS, len(corners)):
        corners, sizes = _fans(corners, sizes)
    starts = sizes.cumsum() - sizes
    outlines = _in_unit_ball(points[corners] if len(corners) else points)

    paint = np.tile(colors.to_rgb(_SURFACE), (len(sizes), 1))
    if field is not None:
        scale = require("matplotlib.cm").ScalarMappable(
            cmap=require("matplotlib").colormaps["viridis"].with_extremes(bad=_NO_VALUE)
        )
        scale.set_array(np.ma.masked_invalid(field))
        add_colour_bar(axes, scale)  # This also widens the range of a constant field.
        paint = scale.to_rgba(np.add.reduceat(field[corners], starts) / sizes)[:, :3]
    if len(sizes):
        if not is_flat:
            paint *= _brightness(outlines, starts, sizes)[:, None]
        is_uniform = (sizes == sizes[0]).all()
        polygons = outlines.reshape(len(sizes), -1, 3) if is_uniform else np.split(outlines, starts[1:])
        # Outlines in the faces' own colours close the seams that smoothing leaves between them.
        axes.add_collection3d(art3d.Poly3DCollection(polygons, facecolors=paint, edgecolors=paint, linewidths=0.3))
    else:
        axes.scatter(*outlines.T, s=4, color=_SURFACE if field is None else scale.to_rgba(field))

    axes.set(xlim=(-1, 1), ylim=(-1, 1), zlim=(-1, 1), proj_type="ortho")
    axes.set_box_aspect((1, 1, 1), zoom=1.65)  # The unit ball then just fits, from any side.
    axes.view_init(*((90, -90) if is_flat else (_ELEVATION, _AZIMUTH)))
    axes.set_axis_off()
    return axes  # type: ignore[no-any-return]


def _vertex_values(values: torch.Tensor | ArrayLike, count: int) -> NDArray[np.float64]:
    """`values` as a vector, with NaN for whatever is not finite."""
    tensor = values.detach().to_dense() if isinstance(values, torch.Tensor) else torch.tensor(np.array(values))
    if tensor.shape not in ((count,), (count, 1)):
        raise ValueError(f"values must have one number for each vertex, shape ({count},), not {tuple(tensor.shape)}")
    if tensor.is_complex():
        raise TypeError(f"values must be real, not {tensor.dtype}: pass their abs() or real part")
    return tensor.cpu().double().flatten().nan_to_num(np.nan, np.nan, np.nan).numpy()


def _in_unit_ball(points: NDArray[np.float64]) -> NDArray[np.float64]:
    """`points` moved and scaled to fill the unit ball, where Matplotlib's projection is accurate."""
    if not len(points):
        return points
    centred = points - (points.min(0) + points.max(0)) / 2
    return centred / (np.linalg.norm(centred, axis=1).max() or 1.0)  # type: ignore[no-any-return]


def _brightness(outlines: NDArray[np.float64], starts: NDArray[np.int64], sizes: NDArray[np.int64]) -> NDArray[Any]:
    """Lambert's law on each polygon's vector area. Both sides are lit, since files disagree on which is the front."""
    following = np.roll(outlines, -1, axis=0)
    following[starts + sizes - 1] = outlines[starts]
    areas = np.add.reduceat(np.cross(outlines, following), starts)
    cosines = np.abs(areas @ _LIGHT) / np.maximum(np.linalg.norm(areas, axis=1), np.finfo(float).tiny)
    return _AMBIENT + (1 - _AMBIENT) * np.minimum(cosines, 1)  # type: ignore[no-any-return]


def _fans(corners: NDArray[np.int64], sizes: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Each polygon as triangles about its first corner."""
    firsts = np.repeat(sizes.cumsum() - sizes, sizes)
    lasts = np.flatnonzero(np.arange(len(corners)) - firsts >= 2)
    return corners[np.stack([firsts[lasts], lasts - 1, lasts], 1)].ravel(), np.full(len(lasts), 3)
