import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.config import load_config
from pipeline.config.loading import to_yaml
from pipeline.errors import UserError

CONFIGS = Path(__file__).parent.parent / "configs"
BASE = """
workdir: runs
data: {train: log.csv, label: click}
fields:
  user: {type: categorical}
  no: {type: numeric, side: item}
"""


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    path = tmp_path_factory.mktemp("config") / "base.yaml"
    path.write_text(BASE)
    return path


def test_extends_and_set(base):
    (base.parent / "deep.yaml").write_text("name: other\nmodel: {dim: 8, deep: {}}")
    child = base.parent / "sub" / "child.yaml"
    child.parent.mkdir()
    child.write_text("extends: [../base.yaml, ../deep.yaml]\nmodel: {interaction: fwfm}")
    config = load_config(child, ["train.l2=1e-3", "model.deep.layers=[4]", "fields.user=null"])
    assert (config.name, config.model.interaction, config.model.dim) == ("child", "fwfm", 8)
    assert (config.train.l2, config.model.deep.layers, list(config.fields)) == (0.001, [4], ["no"])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.dimm=4"], "model: unknown key 'dimm'. Did you mean 'dim'"),
        (["model.dim=big"], "model.dim: expected a valid integer, but got 'big'"),
        (["model.dim=true"], "model.dim: expected a valid integer"),
        (["model.interaction=fwmf"], "Did you mean 'fwfm'"),
        (["model.interaction=deepfm"], "write `interaction: fm` and `deep: {}`"),
        (["model.interaction=afm", "model.options.atention=3"], "Did you mean 'attention'"),
        (["model.interaction=hofm", "model.options.order=1"], "option order"),
        (["train.optimizer=adagard"], "Did you mean 'adagrad'"),
        (["train.objective=lambda"], "needs data.group"),
        (["train.objective=lambda", "data.group=q", "data.time=t"], "needs whole groups"),
        (["train.objective=squared", "data.keep_negatives=0.1"], "needs the logistic objective"),
        (["train.optimizer=discrete", "model.interaction=ffm"], "defined for plain FM"),
        (["train.optimizer=ftrl", "train.l2=0.1"], "train.ftrl.weights"),
        (["train.monitor=rmse"], "rmse is not measured here"),
        (["data.item=no", "model.deep={}"], "splits into a context and an item vector"),
        (
            [
                "data.item=no",
                "data.group=user",
                "data.implicit=true",
                "train.objective=softmax",
                "model.interaction=afm",
            ],
            "splits into",
        ),
        (["fields.user.separator=;"], "fields.user: unknown key 'separator'"),
        (["fields.click={type: numeric}"], "is the label"),
        (["fields.price (EUR)={type: numeric}"], r"price_EUR: \{column: 'price \(EUR\)'"),
        (["fields.self={type: numeric}"], "f_self: {column: 'self'"),
        (["fields.class={type: numeric}"], "f_class: {column: 'class'"),
        (["name=../up"], "cannot name a run"),
        (["data.train=${XFM_NOT_SET}/a"], "XFM_NOT_SET is not set"),
        (["model"], "expected dotted.key=value"),
        (["data.label.x=1"], "label has no keys"),
        (["model.deep=["], "bad YAML"),
    ],
)
def test_mistakes_are_named(base, overrides, message):
    with pytest.raises(UserError, match=message):
        load_config(base, overrides)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("extends: bad.yaml", "extends itself"),
        ("a: 1\na: 2", "line 2.*given twice"),
        ("", "expected keys"),
    ],
)
def test_bad_files(tmp_path, text, message):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_config(tmp_path / "bad.yaml")


keys = st.sampled_from(
    [
        "name",
        "data",
        "data.train",
        "data.label",
        "data.split",
        "data.separator",
        "fields",
        "fields.user",
        "model.deep",
        "model.options",
        "train.l2",
        "train.ftrl.weights",
        "export.gate",
    ]
)
values = st.text("ab1.e-_{}[]:, \"'\n&*!|<~", max_size=12) | st.sampled_from(
    ["null", "0", "1e999", "{}", "[]", "{1: 2}", "'1e3'", "{? [a]: b}"]
)


@given(keys, values)
def test_any_override_gives_a_clear_error_or_a_config_that_survives_saving(base, key, value):
    config = None
    with suppress(UserError):
        config = load_config(base, [f"{key}={value}"])
    if config:
        (base.parent / "saved.yaml").write_text(to_yaml(config))
        assert load_config(base.parent / "saved.yaml") == config


@pytest.mark.parametrize(
    "path", sorted(CONFIGS.rglob("*.yaml")), ids=lambda path: str(path.relative_to(CONFIGS))
)
def test_shipped_configs_are_valid(path, base):
    needs = {"pairwise_fm": ["data.group=user"], "lambdafm": ["data.group=user"]}
    parents = (
        [path] if "workdir" in path.read_text() or "extends" in path.read_text() else [base, path]
    )
    (base.parent / "both.yaml").write_text(f"extends: {[str(parent) for parent in parents]}")
    assert load_config(base.parent / "both.yaml", needs.get(path.stem, [])).data.train


def test_a_mistake_is_reported_before_tensorflow_is_imported(base):
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "pipeline",
        "run",
        base,
        "--set",
        "model.dimm=4",
    ]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert "Did you mean 'dim'" in result.stderr
    assert "tensorflow" not in result.stderr
    assert "Traceback" not in result.stderr
