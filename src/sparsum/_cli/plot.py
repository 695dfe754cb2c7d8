"""`sparsum plot`: a file as a picture."""

from pathlib import Path

from sparsum import plot
from sparsum._atomic import replacing
from sparsum._cli import files
from sparsum._cli.output import plain
from sparsum.mesh import Mesh

_SUFFIXES = (".png", ".svg", ".pdf")
# 1,050 pixels a side, which a laptop's screen shows whole.
_INCHES, _DPI = 7, 150


def run(file: Path, output: Path, kind: str | None) -> None:
    suffix = output.suffix.lower()
    if suffix not in _SUFFIXES:
        raise ValueError(f"{output}: cannot tell the picture's format from the name; expected {' or '.join(_SUFFIXES)}")
    try:
        from matplotlib.figure import Figure  # Unlike pyplot, this needs no display.
    except ImportError as error:
        raise ImportError(f"pictures need Matplotlib ({error}): pip install 'sparsum[plot]'") from None

    loaded, title = files.load(file), plain(file.name)
    figure = Figure((_INCHES, _INCHES), _DPI, layout="constrained")
    if isinstance(loaded, Mesh) and kind in (None, "mesh"):
        plot.mesh(loaded, ax=figure.add_subplot(projection="3d"), title=title)
    elif kind == "mesh":
        raise ValueError(f"{file} holds no mesh: use --kind spy or --kind graph")
    elif kind == "graph":
        plot.graph(files.as_tensor(loaded), ax=figure.add_subplot(), title=title)
    else:
        matrix, how = files.as_matrix(files.as_tensor(loaded))
        plot.spy(matrix, ax=figure.add_subplot(), title=f"{title}, {how}" if how else title)
    with replacing(output) as stream:
        figure.savefig(stream, format=suffix[1:], bbox_inches="tight")
