"""`sparsum convert`: a file in another format."""

from pathlib import Path

from sparsum import io, mesh
from sparsum._cli import files
from sparsum._text.lines import reader_for
from sparsum.io._formats import WRITABLE
from sparsum.mesh._save import WRITERS


def run(source: Path, target: Path, reading: files.Reading) -> None:
    # These come before a long load.
    reader_for(target, {**WRITABLE, **(WRITERS if files.is_mesh(source) else {})})
    if target.exists() and any(target.samefile(path) for path in (source.iterdir() if source.is_dir() else [source])):
        raise ValueError(f"{target} is the input: name another file to write")
    loaded = files.load(source, reading)
    if isinstance(loaded, mesh.Mesh) and files.is_mesh(target):
        mesh.save(target, loaded)
    else:
        io.save(target, files.as_tensor(loaded))
