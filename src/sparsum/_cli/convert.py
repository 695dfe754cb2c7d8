"""`sparsum convert`: a file in another format."""

from pathlib import Path

from sparsum import io
from sparsum._cli import files


def run(source: Path, target: Path) -> None:
    io.save(target, files.as_tensor(files.load(source)))
