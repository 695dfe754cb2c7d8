"""The header of a PLY file: its encoding, and the layout of each element's records."""

from typing import Any, NamedTuple

import numpy as np

from sparsum._text.lines import Text, content, excerpt
from sparsum._text.numbers import parse_counts

_BYTE_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}
_C_TYPES = {"char": "i1", "uchar": "u1", "short": "i2", "ushort": "u2", "int": "i4", "uint": "u4"}
_TYPES = _C_TYPES | {"float": "f4", "double": "f8"}
_TYPES |= {np.dtype(code).name: code for code in [*_TYPES.values(), "i8", "u8", "f2"]}
_BLANK_SEPARATORS = str.maketrans(',;"', "   ")
CORNERS = "vertex_indices"
_WANTED = {"vertex": ["x", "y", "z"], "face": [CORNERS]}
_SYNONYMS = {"vertex_index": CORNERS}


class Property(NamedTuple):
    """One number or, if there is a `length` type, a list that starts with its length."""

    name: str
    dtype: np.dtype[Any]
    length: np.dtype[Any] | None


class Element(NamedTuple):
    name: str
    n_records: int
    properties: dict[str, Property]
    line: int

    @property
    def plural(self) -> str:
        return {"vertex": "vertices", "face": "faces"}.get(self.name, f"{excerpt(self.name)} records")

    @property
    def wanted(self) -> list[str]:
        """The properties that a mesh is made of."""
        return [name for name in _WANTED.get(self.name, []) if name in self.properties]


def read_header(text: Text) -> dict[str, Element]:
    rows = (content(line).translate(_BLANK_SEPARATORS).split() for line in text.header_lines())
    if not any(len(row) == 1 and row[0].lower() == "ply" for row in rows):
        raise text.error("found no 'ply' header", 1)
    elements: dict[str, Element] = {}
    order, element = "", None
    for row in rows:
        match words := [word.lower() for word in row]:
            case [] | ["comment" | "obj_info", *_]:
                pass
            case ["format", encoding, *_] if encoding in _BYTE_ORDERS and not order:
                order = _BYTE_ORDERS[encoding]
            case ["format", "binary", "little" | "big" as end, "endian", *_] if not order:
                order = _BYTE_ORDERS[f"binary_{end}_endian"]
            case ["element", name, count] if order and name not in elements:
                (n_records,) = parse_counts(text, count, (1,), "records")
                element = elements[name] = Element(name, n_records, {}, text.line)
            case ["property", *types, _] if element is not None:
                name = row[-1]
                if name in element.properties:
                    raise text.error(f"the property {excerpt(name)} is declared twice")
                element.properties[name] = _property(text, name, types, order)
            case ["end_header"] | ["end", "header"]:
                elements = {name: _with_usual_names(text, element) for name, element in elements.items()}
                _check(text, elements)
                return elements
            case _:
                expected = "a new 'element', a 'property' or 'end_header'"
                expected = expected if order else f"'format' and {' or '.join(_BYTE_ORDERS)}"
                raise text.error(f"expected {expected}, found {excerpt(' '.join(words))}")
    raise text.error("the file ends before 'end_header'")


def _property(text: Text, name: str, types: list[str], order: str) -> Property:
    match types:
        case [kind] if kind in _TYPES:
            return Property(name, np.dtype(order + _TYPES[kind]), None)
        case ["list", length, kind] if kind in _TYPES and _TYPES.get(length, "f")[0] != "f":
            return Property(name, np.dtype(order + _TYPES[kind]), np.dtype(order + _TYPES[length]))
    raise text.error(f"expected a type such as 'float' or 'list uchar int', found {excerpt(' '.join(types))}")


def _with_usual_names(text: Text, element: Element) -> Element:
    """Find the wanted properties in any case. Among names that differ only in case, those in lower case are meant."""
    wanted = _WANTED.get(element.name, [])
    usual = {name: _SYNONYMS.get(name.lower(), name.lower()) for name in element.properties}
    found = {name: meaning for name, meaning in usual.items() if meaning in wanted}
    meanings = sorted(set(found.values()))
    if len(found) > len(meanings):
        lower = {name: meaning for name, meaning in found.items() if name.islower()}
        if sorted(lower.values()) != meanings:
            cause = f"cannot tell which of {excerpt(' '.join(found))} to read: rename all but {', '.join(wanted)}"
            raise text.error(cause, element.line)
        found = lower
    renamed = [each._replace(name=found.get(name, name)) for name, each in element.properties.items()]
    return element._replace(properties={each.name: each for each in renamed})


def _check(text: Text, elements: dict[str, Element]) -> None:
    if (vertex := elements.get("vertex")) is None:
        raise text.error("the header has no 'element vertex'")
    if vertex.wanted[:2] != ["x", "y"] or any(vertex.properties[axis].length is not None for axis in vertex.wanted):
        raise text.error("a vertex needs the properties x and y, and may have z, each a single number", vertex.line)
    if (strips := elements.get("tristrips")) and strips.n_records:
        raise text.error("triangle strips are not supported: export the model as faces", strips.line)
    if (face := elements.get("face")) and face.n_records:
        corners = face.properties.get(CORNERS)
        if corners is None or corners.length is None or corners.dtype.kind == "f":
            raise text.error(f"a face needs a list of integers named {CORNERS}", face.line)
