"""The docs' `python` and `sh` blocks run, and the config reference is complete."""

import ast
import json
import os
import re
import shlex
import subprocess
import sys
import typing
from pathlib import Path

import keras
import nbclient
import nbformat
import numpy as np
import pytest
import yaml
from pydantic import BaseModel
from servers import serving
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


@pytest.mark.slow
def test_the_notebook_runs(tmp_path):
    notebook = nbformat.read(ROOT / "docs/walkthrough.ipynb", 4)
    nbclient.execute(notebook, cwd=str(tmp_path))
    shown = [
        out["data"] for cell in notebook.cells for out in cell.get("outputs", ()) if "data" in out
    ]
    ours, linear = ast.literal_eval(shown[1]["text/plain"])
    assert ours > linear
    assert any("<iframe" in each.get("text/html", "") for each in shown)


@pytest.mark.slow
def test_the_readme_leads_to_scores_and_the_clients_run(tmp_path):
    """On free ports, and with this environment in place of the one that `make demo` installs."""
    demo, start, *request = blocks(ROOT / "README.md", "console")[0].splitlines()
    (tmp_path / ".venv").symlink_to(sys.prefix)
    make = [*shlex.split(demo, comments=True), "-f", ROOT / "Makefile", "--assume-old=install"]
    subprocess.run(make, cwd=tmp_path, check=True)
    program, command, config, _ = start.split()
    assert (tmp_path / program).exists() and command == "serve"
    with serving(config, cwd=tmp_path) as server:

        def printed(*command):
            ports = {
                "localhost:8501": server.url.split("/")[2],
                "localhost:8500": server.grpc_address,
            }
            code = re.sub("|".join(ports), lambda found: ports[found[0]], command[-1])
            options = {"cwd": tmp_path, "env": os.environ | {"no_proxy": "127.0.0.1"}, "text": True}
            return subprocess.check_output([*command[:-1], code], **options)

        scores = json.loads(printed("sh", "-c", "\n".join(request)))["outputs"]
        assert len(scores) == 2 and all(0 < score < 1 for score in scores)
        clients = "\n".join(blocks(ROOT / "docs/serving.md", "py"))
        by_rest, by_grpc = map(json.loads, printed(sys.executable, "-c", clients).splitlines())
        assert 0 < by_rest[0] == pytest.approx(by_grpc[0], abs=1e-6)
    write_demo(tmp_path / "small/xfm-demo", rows=6000)
    [example] = blocks(ROOT / "README.md", "python")
    subprocess.run([sys.executable, "-c", example], cwd=tmp_path / "small", check=True)
    assert (tmp_path / "small/models/ads/1/saved_model.pb").exists()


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
