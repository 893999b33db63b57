"""The attention layer's imports point one way, and private torch names stay in one module."""

import ast
import re
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "flash_attn"
LAYERS = ["core", "backends", "dispatch", "api"]


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_those_below_it(layer):
    allowed = LAYERS[: LAYERS.index(layer) + 1]
    for file in (PACKAGE / layer).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and re.match(r"flash_attn\b", node.module):
                assert f"{node.module}.".split(".")[1] in allowed, f"{file} imports {node.module}"


def test_private_torch_names_are_in_one_module():
    files = [f for f in PACKAGE.rglob("*.py") if f.parent.name != "benchmark"]  # it times peers
    users = [f for f in files if re.search(r"\btorch(\.\w+)*\._[a-zA-Z]", f.read_text("utf-8"))]
    assert users == [PACKAGE / "core/torch_compat.py"]
