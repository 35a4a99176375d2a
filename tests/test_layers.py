"""Imports point one way."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import skgprn

ROOT = Path(skgprn.__file__).parent
LAYERS = [
    "_inputs",
    "kernels",
    "_solvers",
    "_model",
    "_inference",
    "_predictive",
    "_search",
    "_streams",
    "_store",
    "_regressors",
]


def imports():
    """Map each module to those of the package that it imports, inside functions too."""
    graph = {}
    for path in ROOT.rglob("*.py"):
        name = ".".join(path.relative_to(ROOT.parent).with_suffix("").parts)
        nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        graph[name.removesuffix(".__init__")] = [n for n in nodes if isinstance(n, ast.ImportFrom)]
    return {
        name: {
            inner if (inner := f"{node.module}.{alias.name}") in graph else node.module
            for node in nodes
            for alias in node.names
            if node.module.startswith("skgprn")
        }
        for name, nodes in graph.items()
    }


def test_no_import_cycle():
    graph = imports()
    assert set(TopologicalSorter(graph).static_order()) == set(graph)


def test_layers_import_only_from_below():
    def height(module):
        return next((i for i, layer in enumerate(LAYERS) if f".{layer}." in f"{module}."), None)

    upward = [
        (module, other)
        for module, others in imports().items()
        for other in others
        if None not in (height(module), height(other)) and height(other) > height(module)
    ]
    assert upward == []
