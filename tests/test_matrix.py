"""Every task and trainer, at defaults, through every command, in all pairs of options.

A cell ends with a model that is good on fresh rows, or with a refusal that the docs state. A new
trainer is a line of METHODS. A new option is a line of OPTIONS, and an argument of `write_config`.
"""

from itertools import combinations, product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from helpers import config_file, in_session
from servers import serving
from synthetic import BARS, TASKS, K, day, judge, new_item_correlation, write_config, write_day

from pipeline import api

DOCS = Path(__file__).parent.parent / "docs"
FRESH_ROWS = 2000

# Each name starts with its task. The settings are those that name the method, and no others.
METHODS = {
    "binary-adagrad": [],
    "binary-adam": ["train.optimizer=adam"],
    "binary-ftrl": ["train.optimizer=ftrl"],
    "binary-sketched_ftrl": ["train.optimizer=sketched_ftrl"],
    "binary-discrete": ["train.optimizer=discrete"],
    "binary-robust": ["train.robust={}"],
    "regression-gibbs": [],
    "regression-sgd": ["train.gibbs_sweeps=0"],
    "regression-sketched_ftrl": ["train.optimizer=sketched_ftrl"],
    "regression-discrete": ["train.optimizer=discrete"],
    "ranking-pairwise": ["train.objective=pairwise"],
    "ranking-lambda": ["train.objective=lambda"],
    "ranking-pairwise_by_user": ["train.objective=pairwise", "data.group=user"],
    "ranking-lambda_by_user": ["train.objective=lambda", "data.group=user"],
    "retrieval-als": ["train.objective=als"],
    "retrieval-softmax": ["train.objective=softmax"],
    "retrieval-pairwise": ["train.objective=pairwise"],
    "retrieval-lambda": ["train.objective=lambda"],
}
OPTIONS = {
    "method": list(METHODS),
    "table": [False, True],
    "time": [False, True],
    "weight": [False, True],
    # The first day is delivered twice, the next repeats part of it, and a later day is broken.
    "accidents": [False, True],
    "large": [False, True],  # an update continues the model, and young rows wait for their labels
    "search": ["compare", "tune"],
}


class RequestError(NamedTuple):
    command: str
    methods: list[str]
    options: dict
    message: str
    page: str
    phrase: str


REFUSALS = [
    RequestError(
        "run",
        ["retrieval-als"],
        {"weight": True},
        "als counts a pair once, and takes no data.weight",
        "ranking.md",
        "takes no `data.weight`",
    ),
    RequestError(
        "run",
        ["ranking-pairwise", "ranking-lambda"],
        {"time": True},
        "needs whole groups: write `data.split.by: group`",
        "ranking.md",
        "with `data.time` write `data.split.by: group`",
    ),
    RequestError(
        "update",
        [method for method in METHODS if method.endswith(("sketched_ftrl", "discrete"))],
        {},
        "(sketched_ftrl|discrete) cannot (start from another run|be updated)",
        "updates.md",
        "Discrete FM and Sketched FTRL cannot be updated",
    ),
]


def refusal_of(cell, command):
    for each in REFUSALS:
        applies = cell["method"] in each.methods and each.options.items() <= cell.items()
        if applies and each.command == command:
            return each
    return None


def pairs_of(cell):
    """A cell that cannot run tries only the values that it is refused for."""
    if refusal := refusal_of(cell, "run"):
        cell = {name: cell[name] for name in cell if name in ("method", *refusal.options)}
    return set(combinations(cell.items(), 2))


def all_pairs():
    """Take the cell with the most new pairs, first of all with its method, until none is left."""
    every = [dict(zip(OPTIONS, values, strict=True)) for values in product(*OPTIONS.values())]
    cells, left = [], set().union(*map(pairs_of, every))

    def merit(cell):
        new = pairs_of(cell) & left
        repeats = sum(each | {"method": cell["method"]} == cell for each in cells)
        return sum("method" in dict(pair) for pair in new), len(new), -repeats

    while left:
        cells.append(max(every, key=merit))
        left -= pairs_of(cells[-1])
    return sorted(cells, key=every.index)


def task_of(cell):
    return cell["method"].partition("-")[0]


def name_of(cell):
    return "-".join(name if value is True else value for name, value in cell.items() if value)


CELLS = all_pairs()
RUNNING = [[c for c in CELLS if task_of(c) == t and not refusal_of(c, "run")] for t in TASKS]
QUICK = [cells[0] for cells in RUNNING]
WITH_REPORT_AND_HTTP = [cells[1] for cells in RUNNING]


def test_every_pair_of_values_is_in_a_cell():
    for first, second in combinations(OPTIONS, 2):
        for one, other in product(OPTIONS[first], OPTIONS[second]):
            pair = {first: one, second: other}
            cells = [cell for cell in CELLS if pair.items() <= cell.items()]
            assert cells, pair
            if not ("method" in pair and refusal_of(pair, "run")):
                assert any(not refusal_of(cell, "run") for cell in cells), pair


@pytest.mark.parametrize("refusal", REFUSALS, ids=lambda each: f"{each.command}-{each.methods[0]}")
def test_a_refusal_is_in_a_cell_and_in_the_docs(refusal):
    assert any(refusal_of(cell, refusal.command) == refusal for cell in CELLS)
    is_stated = refusal.phrase in " ".join((DOCS / refusal.page).read_text().split())
    assert is_stated, f"docs/{refusal.page} does not say: {refusal.phrase}"


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_a_linear_model_is_far_below_the_bar(task, tmp_path, no_report):
    api.run(config := api.load_config(write_config(tmp_path, task), ["model.interaction=none"]))
    verdict = judge(task, config, day(task, 3, FRESH_ROWS), day(task, 1))
    assert verdict.gain < BARS[task] / 2, verdict


@pytest.mark.parametrize(
    "cell",
    [pytest.param(cell, marks=[] if cell in QUICK else pytest.mark.slow) for cell in CELLS],
    ids=name_of,
)
def test_a_cell(cell, tmp_path, monkeypatch, request):
    monkeypatch.setattr("pipeline.runs.pointer.SEEN_AFTER_SECONDS", 0)
    if not (in_full := cell in WITH_REPORT_AND_HTTP):
        request.getfixturevalue("no_report")
    task, settings = task_of(cell), METHODS[cell["method"]]
    options = {
        name: cell[name] for name in cell.keys() - {"method", "accidents", "large", "search"}
    }
    path = write_config(tmp_path, task, **options)
    if cell["large"]:
        has_delay = cell["time"] and task != "retrieval"
        settings = [*settings, "update.retrain_rows=0", *["data.label_delay=1h"] * has_delay]
    if refusal := refusal_of(cell, "run"):
        with pytest.raises(api.UserError, match=refusal.message):
            api.run(api.load_config(path, settings))
        return
    config, folder = api.load_config(path, settings), tmp_path / "runs" / task
    next_day, fresh_file = write_day(tmp_path, task, 2), write_day(tmp_path, task, 3, FRESH_ROWS)
    fresh = pd.read_csv(fresh_file)

    new_files = [next_day]
    if cell["accidents"]:
        pd.concat([day(task, 1)] * 2).to_csv(tmp_path / "day1.csv", index=False)
        if not refusal_of(cell, "update"):
            pd.concat([day(task, 1)[-200:], day(task, 2)]).to_csv(next_day, index=False)
        day(task, 4).assign(item="lost").to_csv(tmp_path / "day4.csv", index=False)
        new_files.append(tmp_path / "day4.csv")

    api.run(config)
    check_model(cell, config, fresh_file, days=[1])
    first = answers(config, fresh)

    if refusal := refusal_of(cell, "update"):
        with pytest.raises(api.UserError, match=refusal.message):
            api.update(config, next_day)
        assert states(config) == {1: "served"}
        both_days = f"data.train=[{tmp_path / 'day1.csv'}, {next_day}]"
        api.run(api.load_config(path, [*settings, both_days]))
    else:
        api.update(config, new_files)
        assert api.status(config)["versions"][1]["intake"]["new"] <= len(day(task, 2))
    assert states(config) == {1: "replaced", 2: "served"}
    assert api.status(config)["versions"][0]["rows"] <= 1.01 * len(day(task, 1))
    check_model(cell, config, fresh_file, days=[1, 2])
    assert not answers(config, fresh).equals(first)
    check_serving(config, fresh, in_session(folder / "export/2"))
    if in_full:
        assert "<html" in (folder / "report.html").read_text()

    assert api.rollback(config) == 1
    pd.testing.assert_frame_equal(answers(config, fresh), first, check_exact=True)

    assert api.prune(config, keep=0) == [2]
    assert not (folder / "export/2").exists()

    {"compare": check_compare, "tune": check_tune}[cell["search"]](config, folder)
    assert states(config) == {1: "served", 2: "pruned"}
    pd.testing.assert_frame_equal(answers(config, fresh), first, check_exact=True)

    if in_full:
        with serving(config_file(config, tmp_path / "served.yaml")) as server:
            assert server.loaded() == {1}
            check_serving(config, fresh, over_http(server))


@pytest.mark.slow
def test_an_ordinary_day_of_a_sparse_and_noisy_log_is_published(tmp_path, no_report):
    """Here ALS fits the rows that it has learned far better than it can any new day."""
    no_report.setattr("pipeline.runs.pointer.SEEN_AFTER_SECONDS", 0)
    config = api.load_config(write_config(tmp_path, "retrieval"), METHODS["retrieval-als"])
    for number, rows in ((1, 1500), (2, 3000)):
        log = day("retrieval", number, rows)
        noise = np.random.default_rng(number).random(rows) < 0.3
        log.loc[noise, "item"] = np.roll(log.loc[noise, "item"], 1)
        log.to_csv(tmp_path / f"day{number}.csv", index=False)
    api.run(config)
    api.update(config, tmp_path / "day2.csv")
    assert states(config) == {1: "replaced", 2: "served"}


def states(config):
    return {each["version"]: each["state"] for each in api.status(config)["versions"]}


def answers(config, rows):
    return api.recommend(config, rows[:50]) if config.data.implicit else api.predict(config, rows)


def check_model(cell, config, fresh_file, days):
    """The served model is good on a day that it has not learned, and `evaluate` agrees."""
    task = task_of(cell)
    learned = pd.concat(day(task, number) for number in days)
    verdict = judge(task, config, pd.read_csv(fresh_file), learned)
    assert verdict.gain > BARS[task], verdict
    measured = api.evaluate(config, fresh_file)[verdict.metric]
    assert measured == pytest.approx(verdict.value, abs=1e-4)
    if cell["table"]:
        assert new_item_correlation(task, config) > 0.5
    if task == "retrieval":
        lists = api.recommend(config, k=K)
        assert lists.groupby("user")["item"].nunique().to_dict() == dict.fromkeys(learned.user, K)
        assert lists.merge(learned, on=["user", "item"]).empty


def check_compare(config, folder):
    table = api.compare(config, ["fm"])
    assert list(table["model"]) == ["fm", "linear"]
    [intervals] = [column for column in table if " minus " in column]
    picked, other = table[intervals.partition(" minus ")[0]]
    centre, width = map(float, table[intervals][1].split("±"))
    assert centre == pytest.approx(other - picked, abs=1e-4)
    assert 0 < width < abs(centre)
    assert Path(f"{folder}-compare/report.html").exists()


def check_tune(config, folder):
    best = api.tune(config, trials=2)
    assert api.load_config(f"{folder}-tune/best.yaml").model_dump() == best.model_dump()
    assert best.data == config.data
    for key in ("objective", "optimizer"):
        assert getattr(best.train, key) == getattr(config.train, key)


def over_http(server):
    """As `in_session`, but through a server's REST API."""

    def run(inputs, signature):
        columns = {name: cells.tolist() for name, cells in inputs.items()}
        status, reply = server.post({"signature_name": signature, "inputs": columns})
        assert status == 200, reply
        outputs = reply["outputs"]
        return outputs if isinstance(outputs, dict) else {"score": outputs}

    return run


def check_serving(config, fresh, run):
    """A request of raw values, with no column of the side table, gets what a batch job gives."""
    rows = fresh.drop_duplicates("user")[:20]
    inputs = {
        name: rows[name].to_numpy(np.float32 if field.type == "numeric" else object)
        for name, field in config.fields.items()
        if not field.table
    }
    scores = run(inputs, "serving_default")["score"]
    np.testing.assert_allclose(scores, api.predict(config, rows)["score"], rtol=1e-4, atol=1e-5)
    if config.data.implicit:
        reply, lists = run({"user": inputs["user"]}, "retrieve"), api.recommend(config, rows)
        assert np.ravel(reply["item"]).astype(str).tolist() == lists["item"].tolist()
        np.testing.assert_allclose(np.ravel(reply["score"]), lists["score"], rtol=1e-4, atol=1e-5)
