"""The pattern of a matrix, as an image of entry counts."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from sparsum._ops.create.construct import asarray
from sparsum.plot._canvas import PLAIN, add_colour_bar, require, titled_axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# A block must still cover a pixel after the layout and the colour bar have shrunk the axes, or it may not be drawn.
_PIXELS_A_BLOCK = 1.75
_MAX_ASPECT = 3  # A longer shape is stretched to this, so that it does not become a line.
_GRID_UP_TO = 40  # Beyond this many cells a side, lines between them would hide them.
_MARKED_UP_TO = 500  # So few blocks of a pixel or two are easily missed, and markers on them seldom overlap.
_MARGIN = 0.015  # Keeps the frame off the outermost entries.
_SHADES = ("#6baed6", "#2171b5", "#08204b")  # The lightest, a lone entry's, still stands out from white.


def spy(A: Any, *, ax: "Axes | None" = None, title: str | None = None) -> "Axes":
    """Draw where a matrix has stored entries, and return the axes.

    A matrix with more rows or columns than the axes can show is cut into blocks, each shaded by its count of entries.

    Args:
        A: Anything that `asarray` takes. A vector is drawn as one row. A tensor of higher rank is projected onto its
            first two dimensions.
        ax: The axes to draw on. By default, those of a new figure.
        title: Plain text.
    """
    colors, ticker = require("matplotlib.colors"), require("matplotlib.ticker")
    A = asarray(A)
    if A.ndim == 0:
        raise ValueError("spy needs at least one dimension, but got a scalar: reshape it to (1,)")
    ax = titled_axes(ax, title)
    coords = A._pattern.coords(range(min(A.ndim, 2))).cpu()
    if A.ndim == 1:
        coords = torch.cat([torch.zeros_like(coords), coords])
    rows, columns = (max(size, 1) for size in (1, *A.shape[:2])[-2:])

    aspect = rows / columns
    if max(rows, columns) > _GRID_UP_TO:
        aspect = min(max(aspect, 1 / _MAX_ASPECT), _MAX_ASPECT)
    room = ax.get_position(original=True).transformed(ax.figure.transSubfigure)
    pixels_across = min(room.width, room.height / aspect)
    height, width = _block_size(rows, pixels_across * aspect), _block_size(columns, pixels_across)
    down, across = -(-rows // height), -(-columns // width)
    blocks = coords[0].long() // height * across + coords[1].long() // width
    counts = torch.bincount(blocks, minlength=down * across).view(down, across).numpy()

    most = max(int(counts.max()), 1)
    least = int(counts.min(where=counts > 0, initial=max(most // 2, 1)))
    # The last blocks are drawn whole, though they may overhang the matrix: a sliver of one could vanish.
    right, bottom = across * width - 0.5, down * height - 0.5
    image = ax.imshow(
        np.ma.masked_equal(counts, 0),
        cmap=colors.LinearSegmentedColormap.from_list("entries", _SHADES if most > 1 else [_SHADES[1]] * 2),
        norm=colors.LogNorm(least, max(most, 2)),
        extent=(-0.5, right, bottom, -0.5),
        origin="upper",
        interpolation="nearest",
        aspect="auto",
    )
    if np.count_nonzero(counts) <= _MARKED_UP_TO:
        i, j = counts.nonzero()
        centres = (j + 0.5) * width - 0.5, (i + 0.5) * height - 0.5
        ax.scatter(*centres, s=9, c=image.to_rgba(counts[i, j]), marker="s", linewidths=0)
    ax.set_box_aspect(aspect)
    ax.grid(False)
    if max(rows, columns) <= _GRID_UP_TO:
        ax.hlines(np.arange(rows + 1) - 0.5, -0.5, right, color="0.9", linewidth=0.6)
        ax.vlines(np.arange(columns + 1) - 0.5, -0.5, bottom, color="0.9", linewidth=0.6)
    x_margin, y_margin = _MARGIN * columns * max(aspect, 1), _MARGIN * rows / min(aspect, 1)
    ax.set(xlim=(-0.5 - x_margin, right + x_margin), ylim=(bottom + y_margin, -0.5 - y_margin))
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(ticker.MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
        axis.set_major_formatter(ticker.EngFormatter(sep=""))
    ax.spines[:].set_color("0.6")

    caption = f"{A.nnz:,} stored in {' x '.join(f'{size:,}' for size in A.shape)}"
    if A.fill_value != 0:
        caption += f", the rest {A.fill_value}"
    if A.ndim > 2:
        caption += "\nprojected onto dimensions 0 and 1"
    ax.set_xlabel(caption, **PLAIN)
    if most > 1:
        ticks = sorted({round(count) for count in np.geomspace(least, most, 5)})
        label = f"entries in a block of {height:,} x {width:,}"
        add_colour_bar(ax, image, label=label, ticks=ticker.FixedLocator(ticks), format="{x:,.0f}").minorticks_off()
    return ax


def _block_size(size: int, pixels: float) -> int:
    """How many of `size` rows or columns share a block when all are drawn across `pixels`."""
    return -(-size // max(math.floor(pixels / _PIXELS_A_BLOCK), 1))
