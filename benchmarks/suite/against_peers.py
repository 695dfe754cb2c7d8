"""Each operation on each matrix, in every library that is installed."""

import math
import statistics
import warnings

from suite import libraries, measure
from suite.cases import cases
from suite.matrices import tidy

# The libraries take this many turns, so that a busy moment does not fall on one.
ROUNDS = 2


def time_case(library, case):
    call, operands = library.operations[case.operation], case.converted(library)
    return measure.best_seconds(call, lambda: case.converted(library) if case.is_fresh else operands)


def _time_library(load, sources, checks):
    """For each operation and matrix, the seconds and, with `checks`, the bytes that it cannot avoid moving."""
    warnings.filterwarnings("ignore", "Sparse CSR tensor support")
    library, found = load(), {}
    for name, make in sources.items():
        for title, case in cases(tidy(make())):
            if call := library.operations.get(case.operation):
                moved = checks and case.check(library.back(call(*case.converted(library))))
                found[title, name] = time_case(library, case), moved
    return found


def section(sources, plots):
    peers, speed = libraries.installed(), measure.bandwidth()
    times, moved = {}, {}
    for turn in range(ROUNDS):
        for peer, load in peers.items():
            for key, (seconds, size) in measure.isolated(_time_library, load, sources, turn == 0).items():
                row = times.setdefault(key, {})
                row[peer] = min(row.get(peer, math.inf), seconds)
                moved.setdefault(key, size)
    ratios, rows = {}, []
    for title in dict.fromkeys(title for title, _ in times):
        for name in (name for name in sources if (title, name) in times):
            ours, *theirs = (row := times[title, name]).values()
            ratios.setdefault(title, {})[name] = ratio = min(theirs) / ours
            shown = [1e3 * row[peer] if peer in row else "" for peer in peers]
            rows.append(
                [title, measure.plain(name), *shown, f"{ratio:.2f}", f"{moved[title, name] / ours / speed:.0%}"]
            )

    with plots("peers", (7, 4)) as (ax,):
        for name in sources:
            found = {title.replace("`", ""): by_name[name] for title, by_name in ratios.items() if name in by_name}
            ax.plot(list(found.values()), list(found), "o")
        ax.axvline(1, color="black", linewidth=1)
        ax.set_xscale("log", base=2)
        ax.xaxis.set_major_formatter("{x:g}")
        ax.set(xlabel="The fastest peer's time over sparsum's")
        ax.invert_yaxis()
        for text in ax.legend(ax.lines[:-1], sources, loc="upper left", bbox_to_anchor=(1, 1)).get_texts():
            text.set_parse_math(False)
    mean = statistics.geometric_mean(ratio for by_name in ratios.values() for ratio in by_name.values())
    return f"""## Against other libraries

![Each operation's speed beside the fastest peer's](figures/peers.png)

Times are milliseconds. The ratio is the fastest peer's time over sparsum's, and its geometric mean is {mean:.2f}. The
share is the bytes of the operands and the result, over sparsum's time, against the {speed / 1e9:.1f} GB/s that
`torch.add` reaches on large arrays. It can pass 100% where they fit in cache. MKL inspects a matrix before its products
with dense operands. `A + B`, `A @ A.T`, transposing and triangles get fresh operands for each call, and a peer may
leave its columns unsorted.

{measure.table(["Operation", "Matrix", *peers, "Ratio", "Share of bandwidth"], rows)}"""
