"""Epochs, early stopping, checkpoints and interruption."""

import math
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pipeline.errors import Diverged, Interrupted, UserError
from pipeline.model import checkpoints
from pipeline.model.checkpoints import DamagedCheckpoint, Progress, Snapshot
from pipeline.runtime import files
from pipeline.runtime.console import progress_bar, say
from pipeline.runtime.process import memory_limit, stop_requests
from pipeline.training.trainers.base import Trainer

CHECKPOINT_SECONDS, BETWEEN_EPOCHS_SECONDS = 300, 30
SMALLEST_GAIN, PLATEAU_EPOCHS = 5e-4, 10
DIVERGED_LOSS = 1e4  # per row; an untrained model's is about 1
STOPPED = "stopped and saved. The same command continues from here"

OnEpoch = Callable[[int, dict[str, Any]], None]  # the epoch and its part of the history


class Loop:
    """Runs a trainer until validation stops improving. Only the chief writes."""

    def __init__(self, trainer: Trainer, folder: str, on_epoch: OnEpoch) -> None:
        self.trainer, self.folder, self.on_epoch = trainer, folder, on_epoch
        self.config, self.cluster = trainer.config, trainer.cluster
        self.progress, self.task = Progress(), trainer.config.task
        self.monitor = self.task.monitor
        self.saved_at = time.monotonic()
        self.snapshot: Snapshot | None = None
        self.best_is_stored = True

    def resume(self) -> bool:
        """Load the newest whole checkpoint, if there is any. Training repeats exactly from it."""
        trainer, problems = self.trainer, []
        for name in reversed(self._stored()):
            try:
                path = f"{self.folder}/{name}"
                self.progress = checkpoints.restore(path, trainer.state)
            except DamagedCheckpoint as error:
                problems.append(str(error))
                say("train", f"{error}; trying the one before")
                continue
            done = f"{self.progress.rows:,} rows into epoch {self.progress.epoch + 1}"
            say("train", f"resuming {done}")
            return True
        if problems:
            raise UserError(f"{problems[0]}. Delete {self.folder} to train from the start")
        return False

    def run(self) -> Progress:
        epochs, patience = self.config.train.epochs or 0, self.config.train.patience or 0
        with stop_requests() as stop:
            while self.progress.epoch < epochs and self._stale_epochs() < patience:
                self._train_epoch(stop)
                self._finish_epoch()
                if self.cluster.is_chief:
                    self.on_epoch(self.progress.epoch, self.progress.history[-1])
        if stop.is_set():
            self._save()
            raise Interrupted(STOPPED)
        self._store_best()
        self.snapshot = None
        return self.progress

    def prune(self, keep_latest: int, keep_best: bool = True) -> None:
        names = self._stored()
        for name in names[: max(len(names) - keep_latest, 0)]:
            if not (keep_best and name == self.progress.best_file_name):
                files.remove(f"{self.folder}/{name}")

    def _train_epoch(self, stop: threading.Event) -> None:
        progress, total = self.progress, self.trainer.records.rows("train")
        with progress_bar(f"epoch {progress.epoch + 1}", total) as advance:
            advance(progress.rows)
            started = time.perf_counter()
            for window in self.trainer.epoch(progress.epoch, progress.window):
                if not abs(window.loss) < DIVERGED_LOSS * window.rows:
                    raise self._diverged()
                progress.window += 1
                progress.rows += window.rows
                progress.loss += window.loss
                progress.seconds += time.perf_counter() - started
                advance(window.rows)
                stopping = any(self.cluster.all_gather(stop.is_set()))
                if stopping or time.monotonic() - self.saved_at > CHECKPOINT_SECONDS:
                    self._save()
                if stopping:
                    self.cluster.all_gather("saved")
                    raise Interrupted(STOPPED)
                started = time.perf_counter()

    def _finish_epoch(self) -> None:
        progress = self.progress
        entry = {"loss": progress.loss / progress.rows, "seconds": progress.seconds}
        entry |= self.cluster.all_gather(self._validate())[0]
        entry |= self.trainer.epoch_figures()
        progress.history = [*progress.history, entry]
        value, best = self._value(-1), self._value(progress.best)
        if not entry["validation"] or self.monitor.gain(value, best) > 0:
            progress.best = progress.epoch
        line = f"epoch {progress.epoch + 1:<3} loss {entry['loss']:.4f}"
        line += f"  validation {self.monitor.name} {value:.4f}" if entry["validation"] else ""
        say("train", f"{line}  {progress.rows / progress.seconds:,.0f} rows/s")
        progress.epoch += 1
        progress.window, progress.rows, progress.loss, progress.seconds = 0, 0, 0.0, 0.0
        self._keep_epoch()

    def _keep_epoch(self) -> None:
        """Short epochs are not each written. The best of them waits in memory, if that is ample."""
        model, is_best = self.trainer.model, self.progress.best + 1 == self.progress.epoch
        small = 16 * sum(array.nbytes for array in model.table.arrays.values()) < memory_limit()
        self.best_is_stored |= is_best
        if time.monotonic() - self.saved_at >= BETWEEN_EPOCHS_SECONDS or not small:
            self._save()
        elif is_best and self.cluster.is_chief:
            self.snapshot = self.snapshot or Snapshot(self.trainer.state)
            self.snapshot.take(self.progress)
            self.best_is_stored = False

    def _store_best(self) -> None:
        if (best := self.snapshot) and not self.best_is_stored:
            path = f"{self.folder}/{best.progress.file_name}"
            checkpoints.save(path, best.progress, best.state)
            self.best_is_stored = True

    def _validate(self) -> dict[str, Any]:
        trainer = self.trainer
        if not trainer.records.rows("validation"):
            return {"validation": {}}
        rows = self.task.predict(trainer.model, trainer.records, "validation", self.cluster)
        if not math.isfinite(rows.outputs.sum()):
            raise self._diverged()
        entry: dict[str, Any] = {}
        if not self.config.trains_calibrated and (calibration := self.task.calibration(rows)):
            entry["calibration"] = scale, offset = calibration
            rows = replace(rows, outputs=rows.outputs * scale + offset)
        entry["validation"] = self.task.measure(rows)
        if entry["validation"][self.monitor.name] is None:
            raise UserError(
                f"{self.monitor.name} is undefined on the validation rows: they lack positive "
                "or negative labels, or have labels above 31"
            )
        return entry

    def _value(self, epoch: int) -> float:
        return float(self.progress.history[epoch]["validation"].get(self.monitor.name, math.nan))

    def _stale_epochs(self) -> int:
        """Since the last gain that was worth an epoch.

        Factors grow slowly at first, and then fast. So while the training loss falls ever faster
        and validation is no worse than it began, the run has not started yet.
        """
        gain, history = self.monitor.gain, self.progress.history
        if not (history and history[-1]["validation"]):
            return 0
        last = 0
        for epoch in range(len(history)):
            reached = self._value(last)
            if gain(self._value(epoch), reached) > SMALLEST_GAIN * abs(reached):
                last = epoch
        losses = [entry["loss"] for entry in history[-3:]]
        quickening = len(losses) == 3 and losses[1] - losses[2] > 1.2 * max(
            losses[0] - losses[1], 0
        )
        level = gain(self._value(-1), self._value(0)) > -0.02 * abs(self._value(0))
        return 0 if quickening and level and last < PLATEAU_EPOCHS else len(history) - 1 - last

    def _stored(self) -> list[str]:
        names = [name for name in files.children(self.folder) if name.startswith("epoch-")]
        return sorted(names, key=lambda name: [int(part) for part in name[:-4].split("-")[1:]])

    def _save(self) -> None:
        if self.cluster.is_chief:
            self._store_best()
            path = f"{self.folder}/{self.progress.file_name}"
            checkpoints.save(path, self.progress, self.trainer.state)
            self.prune(keep_latest=2)
        self.saved_at = time.monotonic()

    def _diverged(self) -> Diverged:
        return Diverged(
            f"training diverged in epoch {self.progress.epoch + 1}: the loss is huge or not a "
            "number. Lower train.learning_rate or train.dense_learning_rate, or scale down the "
            "weights in weighted fields"
        )
