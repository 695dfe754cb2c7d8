"""From a file's name to its format."""

from pathlib import Path

from sparsum._text.lines import OPENERS, reader_for, suffix_of
from sparsum.io._edge_list import FROSTT, edge_list
from sparsum.io._format import Format
from sparsum.io._h5ad import H5AD
from sparsum.io._matlab import MATLAB
from sparsum.io._matrix_market import read_matrix_market
from sparsum.io._npz import read_npz
from sparsum.io._parquet import PARQUET
from sparsum.io._table.dialects import DIMACS, METIS
from sparsum.io._tenx import TENX_FILE, TENX_FOLDER
from sparsum.io._write_matrix_market import write_matrix_market
from sparsum.io._write_npz import write_npz

MATRIX_MARKET = Format("Matrix Market", read_matrix_market, write_matrix_market, is_text=True)
NPZ = Format("an .npz archive", read_npz, write_npz, writes_arrays=True)
EDGE_LIST = edge_list(" ")
FORMATS = {
    ".mtx": MATRIX_MARKET,
    ".mm": MATRIX_MARKET,
    ".npz": NPZ,
    ".tns": FROSTT,
    ".txt": EDGE_LIST,
    ".csv": edge_list(","),
    ".tsv": edge_list("\t"),
    **dict.fromkeys((".edges", ".edgelist", ".dat", ".data"), EDGE_LIST),
    ".parquet": PARQUET,
    ".h5ad": H5AD,
    ".h5": TENX_FILE,
    ".mat": MATLAB,
}
WRITABLE = {suffix: format for suffix, format in FORMATS.items() if format.write}
_REFUSED = dict.fromkeys((".gr", ".col", ".clq", ".dimacs"), DIMACS) | dict.fromkeys((".graph", ".metis"), METIS)


def known_format(path: Path) -> Format | None:
    if suffix_of(path) in FORMATS:
        return FORMATS[suffix_of(path)]
    if path.is_dir():
        return TENX_FOLDER
    if path.name.startswith("out."):  # KONECT puts the network's name last
        return EDGE_LIST
    if suffix_of(path) in _REFUSED:
        raise ValueError(f"{path}: {_REFUSED[suffix_of(path)]}")
    return None


def format_to_read(path: Path, *, named: bool) -> Format:
    format = known_format(path)
    if named and (format is None or format.is_text):
        return EDGE_LIST
    format = format or reader_for(path, FORMATS)
    if not format.is_text and path.suffix.lower() in OPENERS:
        raise ValueError(f"{path}: a {suffix_of(path)} file cannot be read through {path.suffix}: unpack it first")
    if named and not format.has_labels:
        raise ValueError(f"{path}: a {suffix_of(path)} file holds no names: use sparsum.io.load")
    return format


def format_to_write(path: Path) -> Format:
    format = reader_for(path, WRITABLE)
    if not format.is_text and path.suffix.lower() in OPENERS:
        raise ValueError(f"{path}: a {suffix_of(path)} file is compressed already: remove {path.suffix} from the name")
    return format
