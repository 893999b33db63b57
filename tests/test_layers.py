"""Imports in flash_attn_dist point one way, between its modules and between its packages."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MODULES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): file
    for file in (ROOT / "flash_attn_dist").rglob("*.py")
}


def imports_of(file):
    """Our modules that a file imports, inside functions too."""
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in MODULES)
        elif isinstance(node, ast.ImportFrom) and node.module in MODULES:
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in MODULES else node.module


@pytest.mark.parametrize("depth", [None, 2], ids=["modules", "packages"])
def test_there_is_no_import_cycle(depth):
    def part(module):
        return ".".join(module.split(".")[:depth])

    graph = {part(module): set() for module in MODULES}
    for module, file in MODULES.items():
        graph[part(module)] |= set(map(part, imports_of(file))) - {part(module)}
    order = list(TopologicalSorter(graph).static_order())  # raises CycleError, naming the cycle
    assert order.index("flash_attn_dist.errors") < order.index("flash_attn_dist.cli")
