"""The commands and their options. Each command is the `run` of the module of its name."""

import argparse
import importlib.metadata
from functools import partial
from pathlib import Path
from typing import NoReturn

_FILE = "a matrix, a tensor or an edge list, or a mesh, which stands for its adjacency matrix"


class UsageError(Exception):
    pass


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see '{self.prog} --help')")


class _Reading(argparse.Action):
    """Gathers the options of `sparsum.io.load` in one dict."""

    def __call__(self, _: object, namespace: argparse.Namespace, value: object, flag: str | None = None) -> None:
        namespace.reading = {**namespace.reading, self.dest: self.const if self.nargs == 0 else value}


def column(text: str) -> int | str:
    return int(text) if text.removeprefix("-").isdecimal() else text


def columns(text: str) -> tuple[int | str, ...]:
    return tuple(map(column, text.split(",")))


def size(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split("x")))


def rows(text: str) -> slice | list[int]:
    if ":" in text:
        return slice(*(int(bound) if bound else None for bound in text.split(":")))
    return [*map(int, text.split(","))]


def _add_reading(command: argparse.ArgumentParser) -> None:
    command.set_defaults(reading={})
    add = partial(command.add_argument_group("reading").add_argument, action=_Reading, default=argparse.SUPPRESS)
    add("--ids", type=columns, metavar="A,B", help="the columns of ids, by name or by position from 0")
    add("--value", type=column, metavar="COLUMN", help="the column of values, or a layer or a variable")
    add("--no-value", dest="value", nargs=0, const=False, help="give every entry the value 1")
    for name, meaning in {"header": "the first row is a header", "symmetric": "entries are mirrored"}.items():
        add(f"--{name}", nargs=0, const=True, help=meaning)
        add(f"--no-{name}", dest=name, nargs=0, const=False, help="or not")
    add("--reduce", choices=("sum", "mean", "amax", "amin"), help="how values at one position combine")
    add("--rows", type=rows, metavar="ROWS", help="the rows to keep, such as 0:100 or 3,7")
    add("--size", type=size, metavar="SHAPE", help="a shape to use in place of the file's, such as 5x7")


def parser() -> argparse.ArgumentParser:
    # An abbreviation that works today could clash with a later option.
    top = _Parser(prog="sparsum", description="Inspect, convert, draw and time sparse data.", allow_abbrev=False)
    top.add_argument("--version", action="version", version=f"sparsum {importlib.metadata.version('sparsum')}")
    commands = top.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    info = command("info", "Show a file's shape, entries, symmetry, row lengths and bytes.")
    convert = command("convert", "Write a file in another format.")
    plot = command("plot", "Draw a file.")
    bench = command("bench", "Time a file's products against dense torch, torch.sparse and SciPy.")
    plan = command("plan", "Print or save an einsum plan, without running it.")
    ahead = command("compile", "Compile the CPU kernels now, so that no later run waits for them.")

    for reader in (info, plot, bench):
        reader.add_argument("file", metavar="FILE", type=Path, help=_FILE)
    for reader in (info, convert, plot, bench, plan):
        _add_reading(reader)
    for reporter in (info, bench):
        reporter.add_argument("--json", action="store_true", help="print one JSON object")

    bench.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="cuda times cuSPARSE and cuBLAS")

    convert.add_argument("source", metavar="IN", type=Path, help=_FILE)
    convert.add_argument("target", metavar="OUT", type=Path, help="the file to write; its suffix picks the format")

    plot.add_argument("-o", "--output", metavar="OUT", type=Path, required=True, help="a .png, .svg or .pdf to write")
    plot.add_argument("--kind", choices=("spy", "graph", "mesh"), help="default: mesh for a mesh, and otherwise spy")

    plan.add_argument("equation", metavar="EQUATION", help="in quotes, such as 'ij,jk->ik'")
    plan.add_argument(
        "operands",
        metavar="SHAPE",
        nargs="+",
        help="100x200 is dense, 100x200:500 is sparse with 500 entries, and '()' is a scalar; or a file",
    )
    plan.add_argument("-o", "--output", metavar="OUT", type=Path, help="also save the plan, for sparsum.Plan.load")
    plan.add_argument("--optimize", metavar="NAME", default="auto", help="an optimiser of opt_einsum, such as greedy")

    ahead.add_argument(
        "--dtypes",
        nargs="+",
        choices=("float32", "float64", "bfloat16", "float16"),
        default=["float32", "float64"],
        metavar="DTYPE",
        help="any of float32, float64, bfloat16 and float16; default: the first two",
    )
    return top
