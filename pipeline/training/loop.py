"""Epochs, early stopping, checkpoints and interruption."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from pipeline import checkpoints, files
from pipeline.checkpoints import DamagedCheckpoint, Progress
from pipeline.console import progress_bar, say
from pipeline.errors import Diverged, Interrupted, UserError
from pipeline.evaluation import metrics, scoring
from pipeline.training.learner import Learner

CHECKPOINT_SECONDS = 300
DIVERGED_LOSS = 1e4  # per row; an untrained model's is about 1

OnEpoch = Callable[[int, dict[str, Any]], None]  # the epoch and its part of the history


class Loop:
    """Runs a learner until validation stops improving. Only the chief writes."""

    def __init__(self, learner: Learner, folder: str, on_epoch: OnEpoch) -> None:
        self.learner, self.folder, self.on_epoch = learner, folder, on_epoch
        self.config, self.cluster = learner.config, learner.cluster
        self.progress = Progress()
        self.saved_at = time.monotonic()

    def resume(self) -> bool:
        """Load the newest whole checkpoint, if there is any. Training repeats exactly from it."""
        learner, problems = self.learner, []
        for name in reversed(self._stored()):
            try:
                state = (learner.model, learner.row_state, learner.other_state)
                self.progress = checkpoints.restore(f"{self.folder}/{name}", *state)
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
        train = self.config.train
        self.progress.label_range = self.learner.model.label_range
        with _stop_requests() as stop:
            while self.progress.epoch < train.epochs and self._stale_epochs() < train.patience:
                self._train_epoch(stop)
                self._finish_epoch()
                if self.cluster.is_chief:
                    self.on_epoch(self.progress.epoch, self.progress.history[-1])
        return self.progress

    def prune(self, keep_latest: int) -> None:
        names = self._stored()
        for name in names[: max(len(names) - keep_latest, 0)]:
            if name != self.progress.best_file_name:
                files.remove(f"{self.folder}/{name}")

    def _train_epoch(self, stop: threading.Event) -> None:
        progress, total = self.progress, self.learner.records.rows("train")
        with progress_bar(f"epoch {progress.epoch + 1}", total) as advance:
            advance(progress.rows)
            started = time.perf_counter()
            for stretch in self.learner.epoch(progress.epoch, progress.stretch):
                if not abs(stretch.loss) < DIVERGED_LOSS * stretch.rows:
                    raise self._diverged()
                progress.stretch += 1
                progress.rows += stretch.rows
                progress.loss += stretch.loss
                progress.seconds += time.perf_counter() - started
                advance(stretch.rows)
                stopping = any(self.cluster.share(stop.is_set()))
                if stopping or time.monotonic() - self.saved_at > CHECKPOINT_SECONDS:
                    self._save()
                if stopping:
                    self.cluster.share("saved")
                    raise Interrupted("stopped and saved. The same command continues from here")
                started = time.perf_counter()

    def _finish_epoch(self) -> None:
        progress, watched = self.progress, self.config.train.watched
        entry = {"loss": progress.loss / progress.rows, "seconds": progress.seconds}
        entry |= self.cluster.share(self._validate() if self.cluster.is_chief else None)[0]
        progress.history = [*progress.history, entry]
        value, best = self._value(-1), self._value(progress.best)
        if not entry["validation"] or metrics.gain(watched, value, best) > 0:
            progress.best = progress.epoch
        line = f"epoch {progress.epoch + 1:<3} loss {entry['loss']:.4f}"
        line += f"  validation {watched} {value:.4f}" if entry["validation"] else ""
        say("train", f"{line}  {progress.rows / progress.seconds:,.0f} rows/s")
        progress.epoch += 1
        progress.stretch, progress.rows, progress.loss, progress.seconds = 0, 0, 0.0, 0.0
        self._save()

    def _validate(self) -> dict[str, Any]:
        config, learner = self.config, self.learner
        if not learner.records.rows("validation"):
            return {"validation": {}}
        scored = scoring.score_split(learner.model, learner.records, "validation", config)
        if not math.isfinite(scored.outputs.sum()):
            raise self._diverged()
        entry: dict[str, Any] = {}
        if config.train.objective == "logistic" and (
            config.train.robust or config.train.optimizer == "discrete"
        ):
            entry["calibration"] = scale, offset = metrics.fit_calibration(scored)
            scored = scored._replace(outputs=scored.outputs * scale + offset)
        entry["validation"] = metrics.measure(scored, config)
        if entry["validation"].get(config.train.watched) is None:
            raise UserError(
                f"{config.train.watched} is undefined on the validation rows: they lack positive "
                "or negative labels, or have labels above 31"
            )
        return entry

    def _value(self, epoch: int) -> float:
        return float(
            self.progress.history[epoch]["validation"].get(self.config.train.watched, math.nan)
        )

    def _stale_epochs(self) -> int:
        return self.progress.epoch - 1 - self.progress.best

    def _stored(self) -> list[str]:
        names = [name for name in files.children(self.folder) if name.startswith("epoch-")]
        return sorted(names, key=lambda name: [int(part) for part in name[:-4].split("-")[1:]])

    def _save(self) -> None:
        learner = self.learner
        if self.cluster.is_chief:
            path = f"{self.folder}/{self.progress.file_name}"
            checkpoints.save(
                path, self.progress, learner.model, learner.row_state, learner.other_state
            )
            self.prune(keep_latest=2)
        self.saved_at = time.monotonic()

    def _diverged(self) -> Diverged:
        return Diverged(
            f"training diverged in epoch {self.progress.epoch + 1}: the loss is huge or not a "
            "number. Lower train.learning_rate or train.dense_learning_rate, or scale down the "
            "weights in weighted fields"
        )


@contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """Turn Ctrl-C and SIGTERM into a flag, so that training stops where it can be saved."""
    stop = threading.Event()
    in_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if in_main else ()
    before = {number: signal.signal(number, lambda *_: stop.set()) for number in numbers}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
    if stop.is_set():
        raise Interrupted("stopped and saved. The same command continues from here")
