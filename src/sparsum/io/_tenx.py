"""10x's .h5 file, and its folder of three. They hold genes by cells, and load as the transpose."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path

from sparsum._text.lines import is_blank, open_text
from sparsum.io import _hdf5
from sparsum.io._format import Contents, Format, Request
from sparsum.io._h5ad import read_anndata
from sparsum.io._matrix_market import read_matrix_market


def _read_file(request: Request) -> Contents:
    with _hdf5.opened(request) as file:
        if "obs" in file:
            return read_anndata(request, file)
        # Before version 3 there was a group for each genome.
        groups = [name for name in file if f"{name}/indptr" in file]
        if (request.value not in groups) if request.value is not None else len(groups) != 1:
            remedy = f"pass value= as one of {groups}" if groups else "neither 10x nor AnnData wrote it"
            raise ValueError(f"the file holds {len(groups)} matrices: {remedy}")
        group = _hdf5.member(file, str(request.value or groups[0]))
        genes = "gene_names" if "gene_names" in group else "features/name"
        labels = tuple(_hdf5.names(request, group, name) for name in ("barcodes", genes)) if request.named else ()
        shape = tuple(_hdf5.dataset(group, "shape", "iu")[:3].tolist()[::-1])
        return _hdf5.read_matrix(request, shape, labels, partial(_hdf5.compressed, request, group, shape, True))


def _only(folder: Path, name: str) -> Path:
    """Archives such as GEO put a sample's name in front. Unpacking may have left the packed file beside it."""
    found = sorted(path for path in folder.iterdir() if re.fullmatch(rf"(?!\._).*(?:{name})(?:\.gz)?", path.name))
    if len({path.name.removesuffix(".gz") for path in found}) != 1:
        raise ValueError(
            f"{folder}: a 10x folder holds one each of matrix.mtx, barcodes.tsv and features.tsv or genes.tsv, "
            f"perhaps with .gz, but {name!r} matches {len(found)} files"
        )
    return found[0]


def _names(path: Path, field: int, count: int) -> list[str]:
    with open_text(path) as text:
        data = b"".join(block.data for block in text.chunks())
    try:
        rows = [line.split("\t") for line in data.decode().split("\n") if not is_blank(line)]
    except UnicodeDecodeError:
        raise ValueError(f"{path}: the names are not valid UTF-8; save the file as UTF-8") from None
    if len(rows) != count:
        raise ValueError(f"{path}: there are {len(rows):,} lines, but the matrix needs {count:,} names and no header")
    return [row[min(field, len(row) - 1)].strip() for row in rows]


def _read_folder(request: Request) -> Contents:
    names = "matrix.mtx", "barcodes.tsv", "features.tsv|genes.tsv"
    matrix, cells, genes = request.readers.step(lambda: [_only(request.path, name) for name in names])
    indices, _, shape = entries = read_matrix_market(replace(request, path=matrix)).entries
    if len(shape) != 2:
        raise ValueError(f"{matrix}: expected genes by cells, but the shape is {shape}")
    labels = (_names(cells, 0, shape[1]), _names(genes, 1, shape[0])) if request.named else ()
    return Contents(entries._replace(indices=indices[::-1], shape=shape[::-1]), labels)


def _read(request: Request) -> Contents:
    return request.readers.step(lambda: _read_file(request))


TENX_FILE = Format("a 10x file", _read, options=("value",), has_labels=True, reads_rows=True)
TENX_FOLDER = Format("a 10x folder", _read_folder, has_labels=True)
