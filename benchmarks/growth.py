"""How the time and the memory of each operation grow with the matrix. Memory is the peak beyond the operands."""

from suite import libraries, matrices, measure, report
from suite.cases import cases

FACTOR = 10
KINDS = ("stencil", "uniform")


def costs(kind, entries):
    library, found = libraries.sparsum(), {}
    for title, case in cases(matrices.tidy(matrices.GENERATED[kind](entries))):
        seconds = case.seconds(library)
        found[title] = seconds, measure.peak_bytes(library.operations[case.operation], *case.converted(library))
    return found


def growth():
    rows = []
    for kind in KINDS:
        small, large = (measure.isolated(costs, kind, matrices.ENTRIES * times) for times in (1, FACTOR))
        for title, (seconds, peak) in large.items():
            before, peak_before = small[title]
            rows.append([title, kind, 1e3 * before, 1e3 * seconds, peak_before / 1e6, peak / 1e6])
    return report.table(["Operation", "Matrix", "ms", f"ms at {FACTOR}x", "MB", f"MB at {FACTOR}x"], rows)


if __name__ == "__main__":
    report.start(report.parser(__doc__))
    print(growth())
