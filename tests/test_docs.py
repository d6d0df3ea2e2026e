"""The docs' `python` and `sh` blocks run, and the config reference is complete."""

import os
import re
import shlex
import subprocess
import sys
import typing
from pathlib import Path

import keras
import numpy as np
import pytest
import yaml
from pydantic import BaseModel
from typer.testing import CliRunner

import fm_layers
from fm_layers.head import Gathered
from pipeline.cli import app
from pipeline.config import Config, registry
from pipeline.workflows.demo import write_demo

ROOT = Path(__file__).parent.parent
PAGES = sorted(ROOT.glob("docs/*.md"))


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "(?:sh|python)")], ids=lambda page: page.stem
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("pipeline.runs.pointer.SEEN_AFTER_SECONDS", 0)
    config = write_demo(Path("xfm-demo"), rows=6000)
    Path("xfm-demo/demo.yaml").write_text(config.read_text() + "train: {epochs: 3}\n")
    programs = blocks(page, "python")
    for program in programs:
        if named := re.match(r"# (\w+\.py)\n", program):
            Path(named[1]).write_text(program)
    commands = "".join(blocks(page, "sh")).splitlines()
    for command in ["xfm run xfm-demo/demo.yaml"] * (page.stem == "serving") + commands:
        result = CliRunner().invoke(app, shlex.split(command)[1:], catch_exceptions=False)
        assert result.exit_code == 0, result.output
    if any(not program.startswith("# ") for program in programs):
        subprocess.run(
            [sys.executable, "-c", "\n".join(programs)],
            check=True,
            env=os.environ | {"TF_USE_LEGACY_KERAS": "1"},
        )


@pytest.mark.parametrize(
    "name", sorted(set(fm_layers.__all__) - {"Interaction", "QuadraticInteraction"})
)
def test_a_layers_example_runs(name):
    example = getattr(fm_layers, name).__doc__.split("Example:")[1].strip()
    result = eval(example, vars(fm_layers) | {"keras": keras, "np": np, "Gathered": Gathered})
    assert np.isfinite(result).all()


def keys_of(section, prefix=""):
    for name, field in section.model_fields.items():
        kinds = (field.annotation, *typing.get_args(field.annotation))
        inner = [kind for kind in kinds if isinstance(kind, type) and issubclass(kind, BaseModel)]
        if name == "fields":
            for kind in map(registry.field_kind, registry.FIELD_KINDS):
                yield from keys_of(kind, "fields.NAME.")
        elif inner and name == "tables":
            yield from keys_of(inner[0], f"{prefix}{name}.NAME.")
        elif inner:
            yield from keys_of(inner[0], f"{prefix}{name}.")
        else:
            yield prefix + name, None if field.is_required() else field.default


def test_the_config_reference_matches_the_classes():
    text = (ROOT / "docs/config.md").read_text()
    listed = dict(re.findall(r"^\| `([\w.]+)` \| (.*?) ?(?<!\\)\|", text, re.MULTILINE))
    actual = dict(keys_of(Config))
    assert listed.keys() == actual.keys()
    for key, default in actual.items():
        if default is not None:
            written = listed[key].strip("`").replace("\\", "")
            assert written == default or yaml.safe_load(written) == default, key


@pytest.mark.parametrize("page", [ROOT / "README.md", *PAGES], ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
