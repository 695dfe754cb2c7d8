"""Files that say what they are, in their comments or in the form of their rows."""

import ast
import functools
import re
from collections.abc import Callable
from typing import NamedTuple

from sparsum._text.lines import Text, excerpt
from sparsum._text.numbers import is_integer, is_number, parse_fields

DIMACS = "DIMACS files are not read: keep the lines that start with 'a' or 'e' in a .txt, and pass ids=(1, 2)"
METIS = "METIS files, which list each node's neighbours on its line, are not read: write a row for each edge"
_FOREIGN = {
    r"\s*+%++\s*+matrixmarket\s++(?:matrix|vector)": "this is Matrix Market: `load` it with the suffix .mtx",
    r"p\s++(?:sp|edges?|col|max|min|asn|tw|cnf|mat)\s++\d++\s++\d++\s*+$": DIMACS,
    r"\*vertices\s++\d": "Pajek files are not read: keep the lines below '*Edges' or '*Arcs' in a .txt",
}
_ANY_FOREIGN = re.compile("|".join(f"({sign})" for sign in _FOREIGN), re.IGNORECASE)
_SHAPE = re.compile(r'[\s"]*+[#%][\s,;]*+shape\s*+:([\d\s,;"()\[\]x-]*+)', re.IGNORECASE)
_COUNT = re.compile(r'[\s"]*+#[\s,;]*+entries:[\s,;]*+(\d{1,19})[\s,;"]++before\b')
END_MARK = "# end\n"
# What we call the column that R's write.table leaves out of its header.
ROW_NAMES = "Unnamed: 0"
_END_MARK = re.compile(rb"#[ \t,;]*+end\b")
_SNAP_UNDIRECTED = re.compile(r'[\s"]*+#[\s,;]*+undirected[\s,;]++graph\b', re.IGNORECASE)
_KONECT = re.compile(r'[\s"]*+%[\s,;]*+(a?sym|bip)[\s,;]++((?:un|pos|multi|sig|wei|dyn)\w++)')
_ATTRIBUTES = re.compile(r"""(?<=[ \t,;])\{(?:['"\d].*)?\}(?=[ \t]*+$)""", re.MULTILINE)
_TUPLE = re.compile(r"(?<![^\s,;])\([^()\n]*,[^()\n]*\)(?![^\s,;])(?![^{\n]*\}\"?\s*$)", re.MULTILINE)
_DOUBLE_COLONS = re.compile(r"\s*+\w++::\w++(?:::.*)?\s*+")


class Said(NamedTuple):
    """What the comments say."""

    shape: tuple[int, ...] | None = None
    entries: int | None = None  # of rows, which the end mark follows
    header: tuple[str, ...] = ()  # the columns that the format gives
    is_undirected: bool = False
    is_bipartite: bool = False
    has_parallel_edges: bool = False

    def after(self, text: Text, line: str) -> "Said":
        """With what the line just read adds."""
        if match := _ANY_FOREIGN.match(line):
            raise text.error(next(cause for cause, sign in zip(_FOREIGN.values(), match.groups(), strict=True) if sign))
        if match := _SHAPE.fullmatch(line):
            sizes = re.findall(r"-?\d+", match[1])
            shape = tuple(parse_fields(text, text.line, sizes, "i" * len(sizes)))
            if self.shape not in (None, shape):
                raise text.error(f"the shape {shape} contradicts the shape {self.shape} above it")
            if min(shape, default=0) < 0:
                raise text.error(f"the shape {shape} has a negative size")
            return self._replace(shape=shape)
        if match := _COUNT.match(line):
            return self._replace(entries=int(match[1]))
        if match := _KONECT.match(line):
            parallel = match[2].startswith(("positive", "multi", "dynamic"))
            return self._replace(
                header=("from", "to", "weight", "timestamp"),
                is_undirected=match[1] == "sym",
                is_bipartite=match[1] == "bip",
                has_parallel_edges=parallel,
            )
        return self._replace(is_undirected=True) if _SNAP_UNDIRECTED.match(line) else self


def count_line(count: int) -> str:
    """It comes first: a file cut after its shape would pass for an empty tensor."""
    return f"# entries: {count} before the end mark\n"


def has_end_mark(data: bytes) -> bool:
    return b"#" in data and _END_MARK.search(data) is not None


def _quoted(match: re.Match[str]) -> str:
    return '"' + match[0].replace('"', '""') + '"'


def quote_attributes(text: str) -> str:
    """networkx ends a row with a dict."""
    return _ATTRIBUTES.sub(_quoted, text)


def quote_tuples(text: str) -> str:
    """networkx's grids have nodes such as (0, 1)."""
    return _TUPLE.sub(_quoted, text)


def tabs_for_colons(text: str) -> str:
    """MovieLens puts :: between fields."""
    return text.replace("::", "\t")


def respellings(lines: list[str]) -> tuple[Callable[[str], str], ...]:
    """What makes ordinary delimited text of these lines. The first count least, for they may be titles."""
    signs: dict[Callable[[str], str], Callable[[str], object]] = {
        quote_attributes: _ATTRIBUTES.search,
        quote_tuples: lambda line: _TUPLE.match(line.lstrip()),
        tabs_for_colons: _DOUBLE_COLONS.fullmatch,
    }
    return tuple(respell for respell, sign in signs.items() if all(map(sign, lines[len(lines) // 2 :])))


def may_be_metis(rows: list[list[str]]) -> bool:
    """A row of counts, and then rows of other lengths that hold the numbers of nodes."""
    if not (2 <= len(rows[0]) <= 4 and all(is_integer(field) and len(field) < 19 for row in rows for field in row)):
        return False
    nodes, is_weighted = int(rows[0][0]), len(rows[0]) > 2 and int(rows[0][2]) in (1, 10, 11)
    holds_nodes = is_weighted or all(1 <= int(field) <= nodes for row in rows[1:] for field in row)
    return holds_nodes and len(rows) - 1 <= nodes and any(len(row) != len(rows[0]) for row in rows)


def _literal(value: ast.expr) -> str:
    """NumPy's and torch's scalars print as calls of one argument."""
    return ast.unparse(value.args[0] if isinstance(value, ast.Call) and len(value.args) == 1 else value)


@functools.lru_cache(1024)
def attribute(attributes: str, name: str | None) -> str:
    """The text of a networkx attribute. As in networkx, an edge with no weight has 1."""
    try:
        tree = ast.parse(attributes, mode="eval").body
    except (SyntaxError, RecursionError, MemoryError):
        tree = None
    if not isinstance(tree, ast.Dict):
        raise ValueError(f"{excerpt(attributes)} is not a dict of attributes")
    pairs = zip(tree.keys, tree.values, strict=True)
    try:
        found = {key.value: _literal(value) for key, value in pairs if isinstance(key, ast.Constant)}
    except RecursionError:
        raise ValueError(f"{excerpt(attributes)} is nested too deeply") from None
    if (name or "weight") in found:
        return found[name or "weight"]
    if name not in (None, "weight"):
        raise ValueError(f"{excerpt(attributes)} has no {name!r}")
    if name is None and (numeric := [key for key in found if is_number(found[key])]):
        raise ValueError(f"{excerpt(attributes)} has no 'weight', and value={numeric[0]!r} would name its number")
    return "1.0"
