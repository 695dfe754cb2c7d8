"""What the layers promise besides the order of their imports, which `lint-imports` keeps."""

import re
from pathlib import Path

import pytest
import torch

import sparsum as ss
from sparsum import _ops
from sparsum._tensor import implements

SOURCES = Path(ss.__file__).parent


def files_with(pattern, folder=""):
    found = (path for path in (SOURCES / folder).rglob("*.py") if re.search(pattern, path.read_text()))
    return {path.relative_to(SOURCES) for path in found}


def test_only_the_tensor_touches_aliasing_state():
    assert {
        path.parts[0] for path in files_with(r"\._(contents|origin|recorded|flipped|holding|is_detached|bridge)\b")
    } == {"_tensor"}


def test_nothing_above_the_kernels_knows_its_back_end():
    users = {path.parts[0] for path in files_with(r"_kernels(\.| import )(cpu|cuda)\b")}
    assert users == {"_kernels"}


def test_every_file_that_registers_is_listed():
    listed = {Path(x.__file__).relative_to(SOURCES) for x in vars(_ops).values() if hasattr(x, "__file__")}
    registering = files_with(r"\bimplements\(|@method|\nregister_|\ncollators\[|\nwrap_fetching\(", "_ops")
    assert registering == {path for path in listed if path.stem != "__init__"}


def test_a_second_handler_is_refused():
    with pytest.raises(RuntimeError, match="has a handler already"):
        implements(torch.matmul)(lambda a, b: None)
    assert (ss.eye(2) @ torch.ones(2)).tolist() == [1, 1]
