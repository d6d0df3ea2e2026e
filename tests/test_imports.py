import ast
import sys
import tomllib
from graphlib import TopologicalSorter
from importlib.metadata import packages_distributions
from pathlib import Path

from packaging.utils import canonicalize_name

ROOT = Path(__file__).parent.parent
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in ("fm_layers", "pipeline")
    for path in (ROOT / package).rglob("*.py")
}


def imported_by(path):
    tree = ast.parse(path.read_text())
    tree.body = [node for node in tree.body if not ast.unparse(node).startswith("if TYPE_CHECKING")]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            inner = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in inner)


def test_imports_never_run_in_a_circle():
    graph = {name: set(imported_by(path)) & set(MODULES) for name, path in MODULES.items()}
    order = list(TopologicalSorter(graph).static_order())
    assert order.index("pipeline.features.encoder") < order.index("pipeline.cli")


def test_every_imported_library_is_declared():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    declared = {canonicalize_name(line.partition(">")[0]) for line in declared}
    imported = {name.partition(".")[0] for path in MODULES.values() for name in imported_by(path)}
    providers = packages_distributions()
    for name in imported - sys.stdlib_module_names - MODULES.keys():
        assert declared & set(map(canonicalize_name, providers[name])), name


def test_the_layers_know_nothing_of_the_pipeline_or_numba():
    paths = (path for name, path in MODULES.items() if name.startswith("fm_layers"))
    imported = {name.partition(".")[0] for path in paths for name in imported_by(path)}
    assert imported - sys.stdlib_module_names == {"fm_layers", "keras", "numpy", "tf_keras"}
