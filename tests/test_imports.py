"""Imports point down, those inside functions too."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

from onnxruntime_ep_amx.task_table import TASKS

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "python/onnxruntime_ep_amx"
# A part may import itself, and the parts on the lines above its own.
LAYERS = [
    ["_native", "messages", "task_table", "terminal"],
    ["stored"],
    ["text", "images", "graph_passes"],
    ["running"],
    ["export", "generation"],
    ["on_demand"],
    ["tasks"],
    ["dropin", "jobs", "langchain", "llama_index", "serving"],
    ["tools"],
    ["cli"],
]
HEIGHTS = {part: height for height, parts in enumerate(LAYERS) for part in parts}
FILES = {
    file.relative_to(base).with_suffix("").as_posix(): file
    for base, folder in ((PACKAGE, "."), (ROOT, "export"), (ROOT, "graph_passes"))
    for file in (base / folder).rglob("*.py")
    if file != PACKAGE / "__init__.py"
}


def imported(name):
    """The modules, and the names in them, as paths within the package."""
    here = ".".join(["onnxruntime_ep_amx", *name.split("/")[:-1]])
    for node in ast.walk(ast.parse(FILES[name].read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            start = "." * getattr(node, "level", 0) + (getattr(node, "module", None) or "")
            for alias in node.names:
                dotted = f"{resolve_name(start, here)}.{alias.name}" if start else alias.name
                package, *path = dotted.split(".")
                if package == "onnxruntime_ep_amx" and path:
                    yield path


def test_imports_point_down():
    upward = {
        f"{name} imports {other}"
        for name in FILES
        for other, *_ in imported(name)
        if other != (own := name.split("/")[0]) and HEIGHTS[other] >= HEIGHTS[own]
    }
    assert not upward


@pytest.mark.parametrize(
    "pattern", ["tasks/base/", "jobs/", "cli/tasks", "serving/service", "serving/models", "_lane"]
)
def test_the_plumbing_knows_no_task(pattern):
    names = [name for name in FILES if pattern in name]
    assert names
    for name in names:
        assert not [path for path in imported(name) if path[0] == "tasks" and path[1] in TASKS]


@pytest.mark.parametrize(
    "folder", [ROOT / "export/tasks", PACKAGE / "tasks", PACKAGE / "tools/verify/references"]
)
def test_each_task_of_the_table_has_its_three_files(folder):
    assert {file.stem for file in folder.glob("[!_]*.py")} == set(TASKS)
