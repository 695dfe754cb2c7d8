"""Products and structure against SciPy, torch.sparse and, where they are installed, MKL and GraphBLAS.

Each library runs in a process of its own, on float32, and its results are checked.
"""

import math
import warnings

from suite import libraries, matrices, measure, report
from suite.cases import cases


def time_library(load, sources, checks):
    """For each operation and matrix, the seconds and, with `checks`, the bytes that it cannot avoid moving."""
    warnings.filterwarnings("ignore", "Sparse CSR tensor support")
    library, found = load(), {}
    for name, make in sources.items():
        for title, case in cases(matrices.tidy(make())):
            if call := library.operations.get(case.operation):
                moved = checks and case.check(library.back(call(*case.converted(library))))
                found[title, name] = case.seconds(library), moved
    return found


def tables(sources, rounds=1):
    """The summary, and every library's times."""
    peers, speed = libraries.installed(), measure.bandwidth()
    times, moved = {}, {}
    for turn in range(rounds):
        for peer, load in peers.items():
            for key, (seconds, size) in measure.isolated(time_library, load, sources, turn == 0).items():
                row = times.setdefault(key, {})
                row[peer] = min(row.get(peer, math.inf), seconds)
                moved.setdefault(key, size)
    ratios, rows = {}, []
    for title in dict.fromkeys(title for title, _ in times):
        for name in (name for name in sources if (title, name) in times):
            ours, *theirs = (row := times[title, name]).values()
            ratios.setdefault(title, {})[name] = ratio = min(theirs) / ours
            shown = [1e3 * row[peer] if peer in row else "" for peer in peers]
            rows.append([title, report.plain(name), *shown, ratio, f"{moved[title, name] / ours / speed:.0%}"])
    header = ["Operation", "Matrix", *(f"{peer}, ms" for peer in peers), "Ratio", f"Share of {speed / 1e9:.1f} GB/s"]
    return report.summary(ratios), report.table(header, rows)


if __name__ == "__main__":
    parser = report.parser(__doc__, takes_folder=True)
    parser.add_argument("--each", action="store_true", help="add each library's time on each matrix")
    parser.add_argument("--rounds", type=int, default=1, help="more keep a busy moment from falling on one library")
    options = report.start(parser)
    print(*tables(matrices.sources(options.folder), options.rounds)[: 1 + options.each], sep="\n")
