"""Rules for the source tree that import-linter cannot check."""

import ast
import sys
from collections import Counter

from tests.support.launch import ROOT, run

TREES = {path.relative_to(ROOT): ast.parse(path.read_text()) for path in (ROOT / "harness").rglob("*.py")}
RUN_FILES = {"run.json", "config.yaml", "metrics.jsonl", "sweep.json", "hang_report.json", "phases.log", "checkpoints"}


def test_no_two_classes_share_a_name():
    classes = (node for tree in TREES.values() for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    names = Counter(node.name.lstrip("_") for node in classes)
    assert [name for name, count in names.items() if count > 1] == []


def test_each_package_is_described_in_one_line_as_in_the_architecture():
    table = (ROOT / "docs/architecture.md").read_text()
    for path, tree in TREES.items():
        if path.name == "__init__.py":
            (line,) = (ast.get_docstring(tree) or "").splitlines()
            assert len(path.parts) != 3 or f"| `{path.parent.name}/` | {line.removesuffix('.')} |" in table


def test_only_io_joins_paths_into_a_run_folder():
    packages = {
        path.parts[1]
        for path, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.BinOp) and getattr(node.right, "value", None) in RUN_FILES
    }
    assert packages == {"io"}


def test_no_loss_config_imports_torch():
    modules = [".".join(path.with_suffix("").parts) for path in TREES if path.match("losses/*/config.py")]
    code = "".join(f"import {name}\nassert 'torch' not in sys.modules, '{name} imports torch'\n" for name in modules)
    assert len(modules) >= 3
    run([sys.executable, "-c", f"import sys\n{code}"])
