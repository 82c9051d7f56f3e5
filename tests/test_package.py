"""The package's shape: its imports, and the private hooks of other libraries that it leans on."""

import ast
import dataclasses
import inspect
import pkgutil

import pytest

import trl_ext
from tests import tiny
from tests.launch import run_script

METHODS = {"minillm", "ppo", "editflow", "parscale", "backdoor"}
HOOKS = [line for line in (tiny.ROOT / "tests/hooks.txt").read_text().splitlines() if line and line[0] != "#"]


def describe(name):
    """A hook's line in hooks.txt."""
    hook = pkgutil.resolve_name(name)
    if not inspect.isroutine(hook):
        return name
    return f"{name}({', '.join(inspect.signature(hook).parameters)})"


@pytest.mark.parametrize("line", HOOKS, ids=lambda line: line.partition("(")[0])
def test_a_private_hook_keeps_its_signature(line):
    assert describe(line.partition("(")[0]) == line


def test_nothing_imports_a_method_from_outside_it():
    package = tiny.ROOT / "trl_ext"
    for path in set(package.rglob("*.py")) - {package / "__init__.py", *package.glob("scripts/*.py")}:
        nodes = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
        imported = {node.module.split(".")[1] for node in nodes if node.module.startswith("trl_ext.")}
        assert imported & METHODS <= {path.relative_to(package).parts[0]}, path


@pytest.mark.parametrize("name", [name for name in trl_ext.__all__ if name.endswith("Trainer")])
def test_every_config_field_has_help(name):
    config = getattr(trl_ext, name.replace("Trainer", "Config"))
    assert [field.name for field in dataclasses.fields(config) if field.init and not field.metadata.get("help")] == []


@pytest.mark.slow
def test_importing_the_package_loads_no_trainer(tmp_path):
    script = tmp_path / "imports.py"
    script.write_text("import sys, trl_ext\nprint([name for name in sys.modules if name.startswith('trl.trainer')])")
    assert run_script(script, fresh=True).splitlines()[-1] == "[]"
