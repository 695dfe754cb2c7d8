"""`sparsum convert`: a file in another format."""

from pathlib import Path

from sparsum import io
from sparsum._cli import files
from sparsum._text.lines import reader_for
from sparsum.io._save import WRITERS


def run(source: Path, target: Path) -> None:
    reader_for(target, WRITERS)  # Refuses a wrong name before a long load.
    io.save(target, files.as_tensor(files.load(source)))
