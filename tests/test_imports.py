import ast
import re
import sys
import tomllib
from collections import Counter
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


# Each imports only from those after it.
ORDER = [
    "__main__",
    "cli",
    "api",
    "estimators",
    "workflows",
    "lifecycle",
    "arguments",
    "server",
    "training",
    "evaluation",
    "serving",
    "tasks",
    "model",
    "preprocess",
    "features",
    "runs",
    "migrations",
    "reading",
    "config",
    "runtime",
    "errors",
]


def imported_by(path, for_typing=False):
    tree = ast.parse(path.read_text())
    if not for_typing:
        tree.body = [n for n in tree.body if not ast.unparse(n).startswith("if TYPE_CHECKING")]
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


def test_each_package_imports_only_from_those_below_it():
    def rank(module):
        return ORDER.index(module.split(".")[1])

    upward = [
        f"{name} imports {other}"
        for name, path in MODULES.items()
        for other in imported_by(path, for_typing=True)
        if name.startswith("pipeline.") and other.startswith("pipeline.")
        if rank(other) < rank(name)
    ]
    assert upward == []


def test_no_two_classes_share_a_name():
    trees = (ast.parse(path.read_text()) for path in MODULES.values())
    names = Counter(n.name for tree in trees for n in tree.body if isinstance(n, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def mentioning(pattern):
    return {name for name, path in MODULES.items() if re.search(pattern, path.read_text())}


def test_only_the_config_asks_which_task_a_model_has():
    asking = mentioning(r"(if|and|or|not|=) [\w.]*data\.implicit|isinstance\(\w+\.task")
    assert asking == {"pipeline.config.root"}
    naming = mentioning(r"tasks\.\w+ import .*(Binary|Regression|Ranking|Retrieval)")
    assert {name.rpartition(".")[0] for name in naming} == {"pipeline.training.objectives"}


def test_only_the_migrations_know_earlier_releases():
    knowing = mentioning(r"\b0\.[12]\.0\b|[Ff]ormat 1|FORMAT_1")
    assert {name.split(".")[1] for name in knowing} == {"migrations"}


def test_the_declared_libraries_are_those_that_are_imported():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    declared = {canonicalize_name(line.partition(">")[0]) for line in declared}
    imported = {name.partition(".")[0] for path in MODULES.values() for name in imported_by(path)}
    imported |= {"tensorflow_recommenders", "duckdb", "polars"}  # by name, when first used
    providers, used = packages_distributions(), {"tzdata"}  # which `zoneinfo` finds by itself
    for name in imported - sys.stdlib_module_names - MODULES.keys():
        providing = declared & set(map(canonicalize_name, providers[name]))
        assert providing, name
        used |= providing
    assert used == declared


def test_the_layers_know_nothing_of_the_pipeline_or_numba():
    paths = (path for name, path in MODULES.items() if name.startswith("fm_layers"))
    imported = {name.partition(".")[0] for path in paths for name in imported_by(path)}
    assert imported - sys.stdlib_module_names == {"fm_layers", "keras", "numpy", "tf_keras"}
