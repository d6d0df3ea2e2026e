"""Random sequences of commands and mishaps, beside a plain model of the ledger."""

import os
import random
import shutil
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from days import DAYS, day_log, known_days, listed_days, write_days
from helpers import change

from pipeline import api
from pipeline.errors import UserError
from pipeline.runs import pointer
from pipeline.runs.layout import RunFolder
from pipeline.runs.server_files import read_models_config
from pipeline.runtime import files

SEEDS = range(int(os.environ.get("XFM_MACHINE_SEEDS", 3)))
STEPS = 20
LATE_AD = "7"  # its clicks come late, in a corrected copy of a day


class Machine:
    """The model: each version's days and predecessor, and the updates that were rolled back."""

    def __init__(self, seed, folder, monkeypatch):
        self.random, self.folder, self.patch = random.Random(seed), folder, monkeypatch
        self.days, self.previous, self.served = {}, {}, None
        self.corrected = {None: frozenset()}  # by version, the days whose late clicks it has
        self.withdrawn, self.pruned, self.last = set(), set(), None
        (folder / "0").mkdir()
        monkeypatch.chdir(folder / "0")
        write_days()
        self.config = api.load_config("ads.yaml")
        api.run(self.config)
        self.publish([(1,)])

    @property
    def line(self):
        """The served model's trainings, each as its days, or a negative number for none."""
        return self.days[self.served]

    def publish(self, line, corrected=()):
        number = api.status(self.config)["served"]
        assert number > max(self.days, default=0)
        self.corrected[number] = self.corrected[self.served].union(corrected)
        self.days[number], self.previous[number], self.served = line, self.served, number

    def new_days(self, asked):
        """What an update learns, or None if it is refused."""
        new = set(asked).difference(*self.line)
        last = {tuple(self.days[number]): number for number in sorted(self.days)}
        for line, number in last.items():
            off_line = list(line[:-1]) == self.line[: len(line) - 1] and line[-1] not in self.line
            if number in self.withdrawn and off_line and len(line) > 1 and set(line[-1]) & new:
                if set(line[-1]) >= new:
                    return None
                new -= set(line[-1])
        return tuple(sorted(new))

    def update(self, asked=None):
        self.last = asked = asked or sorted(self.random.sample(DAYS, self.random.choice([1, 1, 2])))
        paths, new = [f"day{day}.csv" for day in asked], self.new_days(asked)
        if new is None:
            with pytest.raises(UserError, match="rolled back"):
                api.update(self.config, paths)
            return
        api.update(self.config, paths)
        if new:
            self.publish([*self.line, new])

    def resend(self, corrects):
        """A learned day comes again under a new name: whole with late clicks, or in part."""
        day = self.random.choice([day for training in self.line for day in training if day > 0])
        log, path = day_log(day), f"sent{len(list(Path().glob('sent*')))}.csv"
        is_corrected = day in self.corrected[self.served]
        late = (log["ad"] == LATE_AD) & (log["click"] == 0)
        log["click"] |= late & (corrects or is_corrected)
        log[0 if corrects else self.random.randrange(1500) :].assign(note=path).to_csv(
            path, index=False
        )
        api.update(self.config, [path])
        if corrects and not is_corrected:
            self.publish([*self.line, (-len(self.days),)], [day])
            intake = api.status(self.config)["versions"][-1]["intake"]
            assert (intake["new"], intake["corrected"]) == (0, late.sum())

    def correct(self):
        self.resend(corrects=True)

    def overlap(self):
        self.resend(corrects=False)

    def retry(self):
        self.update(self.last)

    def kill(self):
        """The workdir is put back to what it held just before some write of an update."""
        writes, writing, frozen = iter(range(1000)), files.writing, self.folder / "frozen"
        self.last = [self.random.choice(DAYS)]
        fatal, new = self.random.choice([*range(30), "models.config"]), self.new_days(self.last)

        @contextmanager
        def dying(path):
            if fatal in (next(writes), Path(path).name) and not frozen.exists():
                shutil.copytree("runs", frozen, symlinks=True)
                raise UserError("killed")
            with writing(path) as stream:
                yield stream

        with self.patch.context() as patch, suppress(UserError):
            patch.setattr(files, "writing", dying)
            api.update(self.config, [f"day{self.last[0]}.csv"])
        if frozen.exists():
            shutil.rmtree("runs")
            frozen.rename("runs")
        if api.status(self.config)["served"] != self.served:  # all or nothing
            assert new
            self.publish([*self.line, new])
        self.check(server=False)
        self.random.choice([self.retry, self.run])()

    def run(self):
        api.run(self.config)

    def experiment(self):
        other = change(self.config, data__train="day9.csv", train__seed=self.random.randrange(9))
        api.preprocess(other)
        api.train(other)
        if len(self.line) > 1:
            with pytest.raises(UserError, match="--restart"):
                api.run(other)

    def touch(self):
        Path(f"day{self.random.choice([1, *(d for d in self.line[-1] if d > 0)])}.csv").touch()
        self.run()

    def move(self):
        target = self.folder / str(int(Path.cwd().name) + 1)
        shutil.copytree(".", target, symlinks=self.random.random() < 0.5, copy_function=shutil.copy)
        self.patch.chdir(target)
        self.config = api.load_config("ads.yaml")
        self.run()

    def rollback(self):
        to = self.random.choice([None, None, self.random.choice(list(self.days))])
        target = to or self.previous[self.served]
        if target is None or target in self.pruned:
            reason = "is the first" if target is None else f"no version {target}"
            with pytest.raises(UserError, match=reason):
                api.rollback(self.config, to)
            return
        assert api.rollback(self.config, to) == target
        self.withdrawn |= {number for number in self.chain(self.served) if number > target}
        self.withdrawn -= set(self.chain(target))
        self.served = target

    def chain(self, number):
        return [number, *self.chain(self.previous[number])] if number else []

    def prune(self):
        keep, present = self.random.choice([1, 2]), sorted(self.days.keys() - self.pruned)
        self.pruned |= set(present[:-keep]) - {self.served, 1}  # the labels stay on version 1
        api.prune(self.config, keep)
        assert {int(name) for name in os.listdir("runs/ads/export")} == set(present) - self.pruned

    def check(self, server=True):
        expected = sorted(day for training in self.line for day in training if day > 0)
        assert api.status(self.config)["served"] == self.served
        assert known_days(self.config) == listed_days(self.config) == expected
        loaded = read_models_config(RunFolder.of(self.config))
        assert not server or max(loaded.versions) == self.served
        assert not loaded.versions & self.pruned


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_the_served_model_knows_exactly_the_days_of_the_ledger(
    seed, tmp_path, monkeypatch, no_report
):
    monkeypatch.setattr(pointer, "SEEN_AFTER_SECONDS", 0)
    machine = Machine(seed, tmp_path, monkeypatch)
    steps = ["run", "experiment", "touch", "move", "prune", "retry", "retry", "kill", "kill"]
    steps += ["correct", "correct", "overlap"] + ["rollback"] * 3
    steps += ["update"] * (STEPS - len(steps))
    machine.random.shuffle(steps)
    for step in steps:
        print(f"--- {step}")
        getattr(machine, step)()
        machine.check()
