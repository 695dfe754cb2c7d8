"""What all pictures share: the optional libraries, the axes, and text that is drawn as it was typed."""

import importlib
import textwrap
import unicodedata
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.cm import ScalarMappable
    from matplotlib.colorbar import Colorbar

PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}
_TITLE_WIDTH = 48  # Characters that fit beside a colour bar in a figure of the default size.
_UNDRAWABLE = ("Cc", "Cs", "Cn")  # Controls, surrogates and non-characters: fonts lack them, and SVG forbids some.


def require(module: str) -> ModuleType:
    """Import a module of the `plot` extra."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f'pictures need the plot extra ({error}): run pip install ".[plot]" in a clone of sparsum'
        ) from error


def plain(text: object) -> str:
    """`text` with Python's escapes for the characters that cannot be drawn. Draw it with `PLAIN`."""
    return "".join(
        ascii(char)[1:-1] if char != "\n" and unicodedata.category(char) in _UNDRAWABLE else char for char in str(text)
    )


def titled_axes(ax: "Axes | None", title: str | None, projection: str | None = None) -> "Axes":
    """`ax`, or the axes of a new figure, with the title on it."""
    if ax is None:
        ax = require("matplotlib.pyplot").figure(layout="constrained").add_subplot(projection=projection)
    if projection == "3d" and ax.name != "3d":
        raise TypeError('a mesh needs 3-D axes: make ax with figure.add_subplot(projection="3d")')
    if projection is None and ax.name == "3d":
        raise TypeError("this picture needs 2-D axes: make ax with figure.add_subplot()")
    if title is not None:
        # Matplotlib's own wrapping measures text as mathtext.
        lines = (textwrap.fill(line, _TITLE_WIDTH) for line in plain(title).split("\n"))
        ax.set_title("\n".join(lines), **PLAIN)
    return ax


def add_colour_bar(ax: "Axes", colours: "ScalarMappable", **options: Any) -> "Colorbar":
    """Put a colour bar beside `ax`, which stays centred so that its title has room."""
    return ax.figure.colorbar(colours, ax=ax, shrink=0.7, panchor=False, **options)
