"""A benchmark's command line, and its Markdown. Every ratio is the peer's time over sparsum's."""

import argparse
import platform
import re
import statistics
import warnings
from importlib import metadata
from pathlib import Path

import torch

from suite import matrices

PACKAGES = ("torch", "scipy", "mkl", "suitesparse-graphblas")


def machine():
    cpus = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpus.read_text() if cpus.exists() else "")
    versions = {package.name.lower(): package.version for package in metadata.distributions()}
    software = ", ".join(f"{name} {versions[name]}" for name in PACKAGES if name in versions)
    return f"{model[1] if model else platform.machine()} with {torch.get_num_threads()} threads, and {software}"


def _folder(text):
    if not matrices.files(text):
        raise argparse.ArgumentTypeError(f"{text} holds no .mtx or .npz files")
    return Path(text)


def parser(description, *, takes_folder=False):
    found = argparse.ArgumentParser(description=description)
    if takes_folder:
        found.add_argument(
            "folder", nargs="?", type=_folder, help=".mtx and .npz files; by default, generated matrices"
        )
    return found


def start(parser):
    """Returns the options, having printed what the figures were measured on."""
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")
    torch.manual_seed(0)
    print(f"\n`{parser.prog}` on {machine()}.\n", flush=True)
    return options


def figure(number):
    return f"{number:,.0f}" if number >= 1000 else f"{number:.3g}"


def plain(text):
    """`text`, with what Markdown would read as markup escaped."""
    return re.sub(r"[][\\`*_|<>&~$]", r"\\\g<0>", " ".join(text.split()))


def table(header, rows):
    def line(cells):
        return "| " + " | ".join(figure(cell) if isinstance(cell, float) else str(cell) for cell in cells) + " |\n"

    return line(header) + "|---" * len(header) + "|\n" + "".join(map(line, rows))


def summary(ratios):
    """A row for each operation, from its ratio on each matrix."""
    rows = []
    for title, by_matrix in ratios.items():
        worst = min(by_matrix, key=by_matrix.get)
        rows.append([title, statistics.geometric_mean(by_matrix.values()), by_matrix[worst], plain(worst)])
    return table(["Operation", "Ratio, geometric mean", "Worst", "On"], rows)
