"""How time and memory grow with the matrix."""

from suite import libraries, matrices, measure
from suite.against_peers import time_case
from suite.cases import cases

FACTOR = 10
KINDS = ("stencil", "uniform")


def _costs(kind, entries):
    library, found = libraries.sparsum(), {}
    for title, case in cases(matrices.tidy(matrices.GENERATED[kind](entries))):
        seconds = time_case(library, case)
        found[title] = seconds, measure.peak_bytes(library.operations[case.operation], *case.converted(library))
    return found


def section():
    rows, usual = [], matrices.ENTRIES
    for kind in KINDS:
        small, large = (measure.isolated(_costs, kind, entries) for entries in (usual, FACTOR * usual))
        for title, (seconds, peak) in large.items():
            before, peak_before = small[title]
            rows.append(
                [
                    title,
                    kind,
                    1e3 * before,
                    1e3 * seconds,
                    seconds / before,
                    round(peak_before / 1e6),
                    round(peak / 1e6),
                ]
            )
    header = ["Operation", "Matrix", "ms", f"ms at {FACTOR}x", "Growth", "MB", f"MB at {FACTOR}x"]
    return f"""## At ten times the size

From {usual:,} entries to {FACTOR * usual:,}. Memory is the peak beyond the operands, with the result. Time grows faster
than the size where the smaller problem fits in cache.

{measure.table(header, rows)}"""
