"""The docs' examples run and print what they show, and the reference and links are correct."""

import ast
import json
import os
import re
import shlex
import subprocess
import sys
import typing
from contextlib import ExitStack, redirect_stdout
from io import StringIO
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
from pipeline.errors import UserError
from pipeline.workflows.demo import write_demo

ROOT = Path(__file__).parent.parent
PAGES = sorted(ROOT.glob("docs/*.md"))
GUIDES = sorted(ROOT.glob("docs/guides/*.md"))
# A number that stands alone, and not the digits of a name such as day5.csv or ndcg@10.
FIGURE = re.compile(r"(?<![\w@.-])-?\d+(?:,\d{3}(?![\d.]))*(?:\.\d+)?")
# Training rounds differently on other processors and with other numbers of threads.
TOLERANCE = 0.02


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def figures(line):
    """Counts as ints, and measurements as floats."""
    found = [figure.replace(",", "") for figure in FIGURE.findall(line)]
    return [float(figure) if "." in figure else int(figure) for figure in found]


def agrees(shown, printed):
    """Whether a line's figures are among the printed line's, in order. Counts must be exact."""
    remaining = iter(figures(printed))
    return all(
        (pytest.approx(figure, abs=TOLERANCE) if isinstance(figure, float) else figure) in remaining
        for figure in figures(shown)
    )


def check_figures(shown, printed):
    """A page may leave out lines and parts of lines, and its wording is not compared."""
    remaining = iter(printed.splitlines())
    for line in filter(figures, shown.splitlines()):
        assert any(agrees(line, each) for each in remaining), f"{line}\nis not in:\n{printed}"


def test_a_wrong_figure_is_noticed():
    printed = "3,200 rows in 2.7 s\ntest  3,200  0.4043  0.7876"
    check_figures("3,200 rows ...\n...\ntest  3,200  0.4050  0.7870", printed)
    for wrong in ("3,201 rows", "test  3,200  0.4043  0.8876", "test  0.7876  0.4043"):
        with pytest.raises(AssertionError):
            check_figures(wrong, printed)


def run_in_shell(command, server=None, cwd=None):
    """Return what a command prints, with a test server's ports in place of the default ones."""
    if server:
        command = command.replace("localhost:8501", server.url.split("/")[2])
        command = command.replace("localhost:8500", server.grpc_address)
    environment = os.environ | {"no_proxy": "127.0.0.1"}
    return subprocess.check_output(command, shell=True, cwd=cwd, env=environment, text=True)


def run_xfm(command, should_fail):
    """Return what an `xfm` command prints. It runs in this process, to import TensorFlow once."""
    command, _, target = command.partition(" > ")
    result = CliRunner().invoke(app, shlex.split(command)[1:])
    if should_fail:
        assert isinstance(result.exception, UserError), result.output
        return f"{result.output}xfm: {result.exception}"
    assert result.exit_code == 0, f"{command}\n{result.output}{result.exception!r}"
    if target:
        Path(target).write_text(result.stdout)
    return result.output


def follow_guide(page):
    """Run a guide's blocks in order, and yield each output as shown and as printed.

    A `python` block is run, and a `text` block shows its output. A `yaml` block that starts with
    a file's name is saved. In a `console` block, each `$` command is run, and its output follows.
    """
    fenced = re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    variables, server = {}, None
    with ExitStack() as stack:
        for language, body in fenced:
            if language == "python":
                with redirect_stdout(StringIO()) as output:
                    exec(body, variables)
            elif language == "text":
                words = re.compile(r"\b[a-z_]+\b")  # these come from the data, not from messages
                assert words.findall(body) == words.findall(output.getvalue())
                yield body, output.getvalue()
            elif language == "yaml" and (named := re.match(r"# (\w+\.yaml)\n", body)):
                Path(named[1]).write_text(body)
            elif language == "console":
                for step in re.split(r"^\$ ", body.replace("\\\n", ""), flags=re.MULTILINE)[1:]:
                    command, _, shown = step.partition("\n")
                    if command.startswith("xfm serve "):
                        server = stack.enter_context(serving(command.split()[2]))
                    elif command == "kill %1":
                        stack.close()
                    elif command.startswith("xfm "):
                        yield shown, run_xfm(command, should_fail="xfm: " in shown)
                    else:
                        yield shown, run_in_shell(command, server)


@pytest.mark.slow
@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.stem)
def test_a_guide_prints_what_it_shows(page, tmp_path, monkeypatch, no_report):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("pipeline.runs.pointer.SEEN_AFTER_SECONDS", 0)
    outputs = list(follow_guide(page))
    assert any(figures(shown) for shown, _ in outputs)
    for shown, printed in outputs:
        check_figures(shown, printed)


@pytest.mark.slow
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
    first_block = blocks(ROOT / "README.md", "console")[0].splitlines()
    demo, start, *request, test = first_block
    (tmp_path / ".venv").symlink_to(sys.prefix)
    options = ["-f", ROOT / "Makefile", "--assume-old=install"]
    make_demo, make_test = ([*shlex.split(line, comments=True), *options] for line in (demo, test))
    subprocess.run([*make_test, "--dry-run"], cwd=tmp_path, check=True)
    printed = subprocess.check_output(make_demo, cwd=tmp_path, text=True)
    check_figures(blocks(ROOT / "README.md", "text")[0], printed)
    program, command, config, _ = start.split()
    assert (tmp_path / program).exists() and command == "serve"
    with serving(config, cwd=tmp_path) as server:
        scores = json.loads(run_in_shell("\n".join(request), server, tmp_path))["outputs"]
        assert len(scores) == 2 and all(0 < score < 1 for score in scores)
        clients = "\n".join(blocks(ROOT / "docs/serving.md", "py"))
        replies = run_in_shell(shlex.join([sys.executable, "-c", clients]), server, tmp_path)
        by_rest, by_grpc = map(json.loads, replies.splitlines())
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


def test_the_messages_that_troubleshooting_quotes_are_in_the_source():
    errors = (ROOT / "docs/troubleshooting.md").read_text().split("\n## ")[1]
    quoted = re.findall(r"^\| `(.*?)` \|", errors, re.MULTILINE)
    strings = "\n".join(
        node.value
        for path in ROOT.glob("pipeline/**/*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    )
    assert quoted and not [fragment for fragment in quoted if fragment not in strings]


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert not [page for page in PAGES + GUIDES if f"({page.relative_to(ROOT)})" not in readme]


@pytest.mark.parametrize("name", ["CONTRIBUTING.md", "docs/architecture.md"])
def test_the_source_files_that_a_page_names_exist(name):
    paths = re.findall(r"`(\w+/[\w/]*(?:\.py)?)`", (ROOT / name).read_text())
    sources = [path for path in paths if path.endswith(".py") or path.startswith("pipeline/")]
    assert sources and not [path for path in sources if not (ROOT / path).exists()]


@pytest.mark.parametrize(
    "page",
    [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *PAGES, *GUIDES],
    ids=lambda page: page.stem,
)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
