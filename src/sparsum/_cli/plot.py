"""`sparsum plot`: a file as a picture."""

from pathlib import Path

from _sparsum_command.output import plain
from sparsum import plot
from sparsum._atomic import replacing
from sparsum._cli import files
from sparsum.mesh import Mesh
from sparsum.plot._canvas import require

_SUFFIXES = (".png", ".svg", ".pdf")
# 1,050 pixels a side, which a laptop's screen shows whole.
_INCHES, _DPI = 7, 150


def run(file: Path, output: Path, kind: str | None, reading: files.Reading) -> None:
    suffix = output.suffix.lower()
    if suffix not in _SUFFIXES:
        raise ValueError(f"{output}: cannot tell the picture's format from the name; expected {' or '.join(_SUFFIXES)}")
    figure = require("matplotlib.figure").Figure((_INCHES, _INCHES), _DPI, layout="constrained")  # needs no display
    loaded, title = files.load(file, reading), plain(file.name)
    if isinstance(loaded, Mesh) and kind in (None, "mesh"):
        plot.mesh(loaded, ax=figure.add_subplot(projection="3d"), title=title)
    elif kind == "mesh":
        raise ValueError(f"{file} holds no mesh: use --kind spy or --kind graph")
    else:
        draw = plot.graph if kind == "graph" else plot.spy
        draw(files.as_tensor(loaded), ax=figure.add_subplot(), title=title)
    with replacing(output) as stream:
        figure.savefig(stream, format=suffix[1:], bbox_inches="tight")
