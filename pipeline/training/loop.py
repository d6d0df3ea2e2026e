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
from pipeline.training.early_stopping import stale_epochs
from pipeline.training.trainers.base import Trainer

CHECKPOINT_SECONDS = 300  # within an epoch; bounds the work that a crash loses
BETWEEN_EPOCHS_SECONDS = 30  # writing after every short epoch would take longer than training
SNAPSHOT_MEMORY_FACTOR = 16  # an in-memory copy may take at most 1/16 of the memory
DIVERGED_LOSS = 1e4  # per row; an untrained model's is about 1
STOPPED = "stopped and saved. The same command continues from here"

OnEpoch = Callable[[int, dict[str, Any]], None]  # called with the epoch and its history entry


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
        """Load the newest undamaged checkpoint, and return whether there was one."""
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
        """Train until early stopping or the last epoch. Raises Interrupted on a stop signal."""
        epochs, patience = self.config.train.epochs or 0, self.config.train.patience or 0
        with stop_requests() as stop:
            while self.progress.epoch < epochs and (
                self.progress.epoch < self.trainer.min_epochs or self._stale_epochs() < patience
            ):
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
        """Delete old checkpoints."""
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
        """Validate, add the epoch to the history, and checkpoint it."""
        progress = self.progress
        entry = {"loss": progress.loss / progress.rows, "seconds": progress.seconds}
        entry |= self.cluster.all_gather(self._validate())[0]
        entry |= self.trainer.epoch_figures()
        progress.history = [*progress.history, entry]
        value, best = self._value(-1), self._value(progress.best)
        if not entry["validation"] or self.monitor.gain(value, best) > 0:
            progress.best = progress.epoch
        line = f"epoch {progress.epoch + 1:<3} loss {entry['loss']:.4f}"
        if entry["validation"]:
            line += f"  validation {self.monitor.name} {value:.4f}"
        say("train", f"{line}  {progress.rows / progress.seconds:,.0f} rows/s")
        progress.epoch += 1
        progress.window, progress.rows, progress.loss, progress.seconds = 0, 0, 0.0, 0.0
        self._checkpoint_epoch()

    def _checkpoint_epoch(self) -> None:
        """Write a checkpoint, or for short epochs of a small model, keep the best in memory."""
        is_best = self.progress.best + 1 == self.progress.epoch
        table_bytes = sum(array.nbytes for array in self.trainer.model.table.arrays.values())
        is_small = SNAPSHOT_MEMORY_FACTOR * table_bytes < memory_limit()
        self.best_is_stored |= is_best
        if time.monotonic() - self.saved_at >= BETWEEN_EPOCHS_SECONDS or not is_small:
            self._save()
        elif is_best and self.cluster.is_chief:
            self.snapshot = self.snapshot or Snapshot(self.trainer.state)
            self.snapshot.take(self.progress)
            self.best_is_stored = False

    def _store_best(self) -> None:
        """Write the in-memory snapshot of the best epoch, unless it is on disk."""
        best = self.snapshot
        if best and not self.best_is_stored:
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
            entry["calibration"] = calibration
            scale, offset = calibration
            rows = replace(rows, outputs=rows.outputs * scale + offset)
        entry["validation"] = self.task.measure(rows)
        if entry["validation"][self.monitor.name] is None:
            raise UserError(
                f"{self.monitor.name} is undefined on the validation rows: they lack positive "
                "or negative labels, or have labels above 31"
            )
        return entry

    def _value(self, epoch: int) -> float:
        """The monitored validation metric of an epoch, or NaN without validation rows."""
        return float(self.progress.history[epoch]["validation"].get(self.monitor.name, math.nan))

    def _stale_epochs(self) -> int:
        history = self.progress.history
        if not (history and history[-1]["validation"]):
            return 0
        values = [self._value(epoch) for epoch in range(len(history))]
        return stale_epochs(self.monitor, values, [entry["loss"] for entry in history])

    def _stored(self) -> list[str]:
        """The checkpoints' file names, oldest first."""
        names = [name for name in files.children(self.folder) if name.startswith("epoch-")]
        return sorted(
            names, key=lambda name: [int(part) for part in name.removesuffix(".npz").split("-")[1:]]
        )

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
