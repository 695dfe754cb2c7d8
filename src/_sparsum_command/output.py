"""What the commands print."""

import json
from collections.abc import Collection, Iterable, Sequence
from typing import Any

Report = dict[str, Any]


def plain(text: object) -> str:
    """One line that a terminal shows as it is: control characters and undecodable bytes become escapes."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def shape_text(shape: Iterable[int]) -> str:
    return " x ".join(f"{size:,}" for size in shape) or "()"


def print_json(report: Report) -> None:
    print(json.dumps(report, indent=2, allow_nan=False))


def print_table(rows: Sequence[Sequence[str]], right: Collection[int] = ()) -> None:
    """Print indented columns, of which those in `right` are aligned to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (cell.rjust(widths[i]) if i in right else cell.ljust(widths[i]) for i, cell in enumerate(row))
        print(f"  {'   '.join(cells)}".rstrip())
