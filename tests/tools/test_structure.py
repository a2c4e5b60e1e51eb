"""The folders are layers that import one way, and a missing private name of torch's is survived."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import fusednorm
from fusednorm._build import toolchain

PACKAGE = Path(fusednorm.__file__).parent
LAYERS = [
    "_torch",
    "_build",
    "_op",
    "functional",
    "autograd",
    "modules",
    "compat",
    "_recompute",
    "_patch",
    "_fuse",
]
NATIVE_LAYERS = ["core", "device", "access", "stages", "families", "binding"]


def relative_imports(path):
    """The files that a source file imports from its own package."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            home = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for alias in node.names:
                files = [home / f"{alias.name}.py", home.with_suffix(".py"), home / "__init__.py"]
                yield next(file for file in files if file.exists())


def test_python_layers_import_downwards():
    def layer(path):
        name = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        return LAYERS.index(name) if name in LAYERS else len(LAYERS)

    pairs = [(path, used) for path in PACKAGE.rglob("*.py") for used in relative_imports(path)]
    assert pairs and [pair for pair in pairs if layer(pair[1]) > layer(pair[0])] == []


@pytest.mark.parametrize("folder", ["fusednorm/_op", "fusednorm/functional", "benchmarks"])
def test_no_module_is_in_a_cycle(folder):
    graph = {path: set(relative_imports(path)) for path in (PACKAGE.parent / folder).rglob("*.py")}
    assert set(graphlib.TopologicalSorter(graph).static_order()) >= graph.keys()


def test_native_layers_include_downwards_and_only_the_binding_sees_torch():
    for path in toolchain.source_files():
        own, text = path.relative_to(toolchain.CSRC).parts[0], path.read_text()
        for used in re.findall(r'#include "(\w+)/', text):
            assert NATIVE_LAYERS.index(used) <= NATIVE_LAYERS.index(own), path
        assert own == "binding" or not re.search(r"#include <(ATen|c10|torch)/", text), path


_WITHOUT_A_NAME = """
import os, pkgutil, sys, warnings, torch
resolve = pkgutil.resolve_name
for lost in sys.argv[1:]:
    if child := os.fork():
        assert os.waitpid(child, 0)[1] == 0, lost
        continue
    pkgutil.resolve_name = lambda name: resolve(name + "_gone" * (name == lost))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        import fusednorm
    assert [lost in str(warning.message) for warning in caught].count(True) == 1
    model = torch.nn.Sequential(fusednorm.RMSNorm(8), torch.nn.LayerNorm(8))
    fusednorm.patch(model)
    x = torch.randn(3, 8, requires_grad=True)
    want = torch.nn.functional.layer_norm(torch.nn.functional.rms_norm(x, (8,)), (8,))
    torch.testing.assert_close(*[(y, *torch.autograd.grad(y, x, x)) for y in (model(x), want)])
    break
"""


def test_losing_any_private_name_warns_and_leaves_the_results():
    names = re.findall(r'"(torch[\w.]*:[\w.]+)"', (PACKAGE / "_torch/private.py").read_text())
    assert len(names) > 10
    subprocess.run([sys.executable, "-c", _WITHOUT_A_NAME, *names], cwd=PACKAGE.parent, check=True)
