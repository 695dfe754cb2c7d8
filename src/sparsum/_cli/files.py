"""Opening whatever file a command is given."""

import shlex
from pathlib import Path
from typing import Any

from sparsum import io, mesh
from sparsum._tensor import SparseTensor
from sparsum._text.lines import reader_for, suffix_of
from sparsum.io._formats import FORMATS, known_format
from sparsum.io._table.columns import AmbiguityError
from sparsum.mesh._load import READERS as MESH_READERS

Loaded = mesh.Mesh | SparseTensor
Reading = dict[str, Any]  # options of `io.load`


def is_mesh(path: Path) -> bool:
    return suffix_of(path) in MESH_READERS


def load(path: Path, reading: Reading) -> Loaded:
    if is_mesh(path):
        if reading:
            raise ValueError(f"{path}: --{next(iter(reading))} means nothing for a mesh: leave it out")
        return mesh.load(path)
    if known_format(path) is None:
        reader_for(path, {**FORMATS, **MESH_READERS})
    try:
        return io.load(path, **reading)
    except AmbiguityError as error:
        choices = (" ".join(_flag(*option) for option in choice.items()) for choice in error.choices)
        raise ValueError(f"{error.cause}. Pass {', or '.join(choices)}") from None


def _flag(option: str, value: Any) -> str:
    if isinstance(value, bool):
        return f"--{option}" if value else f"--no-{option}"
    return f"--{option} {shlex.quote(','.join(map(str, value)) if isinstance(value, tuple) else str(value))}"


def as_tensor(loaded: Loaded) -> SparseTensor:
    return loaded.adjacency() if isinstance(loaded, mesh.Mesh) else loaded
