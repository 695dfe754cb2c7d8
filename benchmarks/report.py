"""Runs the benchmark suite, and writes docs/benchmarks.md with its figures. It takes about ten minutes."""

import argparse
import platform
import re
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path

import matplotlib
import torch
from matplotlib.figure import Figure
from suite import against_dense, against_peers, growth, matrices

PACKAGES = ("torch", "scipy", "mkl", "suitesparse-graphblas")


def machine():
    cpus = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpus.read_text() if cpus.exists() else "")
    versions = {package.name.lower(): package.version for package in metadata.distributions()}
    software = ", ".join(f"{name} {versions[name]}" for name in PACKAGES if name in versions)
    return f"{model[1] if model else platform.machine()} with {torch.get_num_threads()} threads, and {software}"


def write_report(sources, docs):
    figures = {}

    @contextmanager
    def plots(name, size, count=1):
        figures[name] = Figure(size, layout="constrained")
        with matplotlib.rc_context({"axes.grid": True, "grid.alpha": 0.3}):
            yield figures[name].subplots(1, count, squeeze=False)[0]

    torch.manual_seed(0)
    head = f"""# Benchmarks

`make bench` writes this page from generated matrices, and `make bench FOLDER=path` from the `.mtx` and `.npz` files in
a folder. MKL and GraphBLAS take part after `pip install mkl sparse-dot-mkl python-graphblas`. Each library runs in a
process of its own, on float32, and its results are checked. [Performance](performance.md) races on public files.

This run: {machine()}.
"""
    sections = [head, against_peers.section(sources, plots), against_dense.section(plots), growth.section()]
    (docs / "figures").mkdir(parents=True, exist_ok=True)
    for name, figure in figures.items():
        figure.savefig(docs / "figures" / f"{name}.png", dpi=100)
    (docs / "benchmarks.md").write_text("\n".join(sections), encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", help=".mtx and .npz files; by default, generated matrices")
    parser.add_argument("--docs", type=Path, default=Path(__file__).parent.parent / "docs", help="where to write")
    options = parser.parse_args()
    if not (found := matrices.sources(options.folder or None)):
        parser.error(f"{options.folder} holds no .mtx or .npz files")
    write_report(found, options.docs)
    print(f"Wrote {options.docs / 'benchmarks.md'}")
