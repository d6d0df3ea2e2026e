"""Applying a batch's gradients to the model."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from pipeline.config import Config
from pipeline.model.checkpoints import State
from pipeline.model.table import VALUES
from pipeline.runtime.libraries import numba_kernel
from pipeline.runtime.simd import PREFETCH_DISTANCE, prefetch
from pipeline.training.optimizers.adam import Adam
from pipeline.training.regularization import NOISE, LearnedL2

FIRST_ID, NO_L2 = np.zeros(1, np.int32), np.zeros(1, np.float32)
# An adaptive optimizer's first steps are its largest, and every common id of a batch takes one in
# the same direction. A linear warm-up keeps them from overshooting.
WARMUP_STEPS = 200
# Above this many values in concurrent batches, steps are damped until the accumulators have grown.
UNDAMPED_VALUES = 5000
# Ids that most rows share all get the same gradient, and the score is quadratic in their sum. So
# the factors' steps are damped when two rows share more than this many ids on average.
UNDAMPED_OVERLAP = 7


class RowGradients(NamedTuple):
    """One batch's gradients and L2 strengths, for its distinct ids in one table partition."""

    ids: np.ndarray
    uses: np.ndarray  # weighted occurrences
    weights_l2: np.ndarray
    factors_l2: np.ndarray
    weights: np.ndarray  # gradients, summed over the batch
    factors: np.ndarray


class Step(NamedTuple):
    """What the embedding updates of one step share."""

    number: int
    optimizers: dict[str, Any]  # an optimizer for each part, at this step's rates


class Updater:
    """Holds the optimizers and their state. Dense weights always use Adam, except the bias."""

    def __init__(
        self, state: State, config: Config, rows: int, batch_size: int, workers: int
    ) -> None:
        model = state.model
        self.model, self.table, self.config, self.train = model, model.table, config, config.train
        self.steps = state.add("steps", np.zeros(1, np.int64))
        self.steps_per_epoch = -(-rows // (batch_size * workers))
        self.warm_up = max(WARMUP_STEPS // workers, 1)
        self.before_use: Callable[[np.ndarray], None] | None = None
        largest_batch = max(batch_size, self.train.batch_size or 0)
        concurrent_rows = largest_batch * max(self.train.threads or 1, 2) / 2
        damping = max(concurrent_rows * model.row_width / UNDAMPED_VALUES, 1.0)
        self.damping = dict.fromkeys(["weights", "bias", "dense"], damping)
        self.damping["factors"] = max(damping, (model.overlap / UNDAMPED_OVERLAP) ** 2)
        self.begin(0)
        assert model.variables[0] is model.head.bias
        trainable = model.dense[None, : model.trainable]
        self.dense = {"bias": trainable[:, :1], "dense": trainable[:, 1:]}
        spec, learned = config.model.entry, self.train.learned_penalties or []
        self.learned_l2 = LearnedL2(state, learned, rows, spec.pair_prior)
        dense_l2 = spec.dense_l2 if self.learned_l2.learns_factors else 0
        self.dense_l2 = np.array([dense_l2 / self.steps_per_epoch], np.float32)
        self.given_l2 = np.array([self.train.linear_l2 or 0, self.train.l2 or 0], np.float32)
        self._declare_state(state)

    def _declare_state(self, state: State) -> None:
        for part in VALUES:
            width = self.optimizers[part].state_width(self.table.arrays[part].shape[1])
            state.add_per_id(f"{part}_state", width)
        self.dense_state = {
            part: np.zeros((1, self.optimizers[part].state_width(values.shape[1])), np.float32)
            for part, values in self.dense.items()
        }
        state.add("bias_state", self.dense_state["bias"])
        adam = self.dense_state["dense"][0]  # two moments of all but the bias, and a step count
        for name, moment in zip(("means", "squares"), adam[:-1].reshape(2, -1), strict=True):
            state.add_dense(f"dense_{name}", moment, start=1)
        state.add("dense_steps", adam[-1:])
        if self.train.table_l2:
            self.last_l2_step = state.add_per_id("last_l2_step", 1, np.int64, inherited=False)

    def begin(self, epoch: int, scale: float = 1) -> None:
        """Create the optimizers, with the warm-up, this epoch's decay and `scale` on the rates."""
        self.stage = epoch, scale
        warmed_up = min((int(self.steps[0]) + 1) / self.warm_up, 1)
        scale *= warmed_up * self.train.decay**epoch
        kinds = dict.fromkeys(["weights", "factors", "bias"], self.config.optimizer)
        kinds["dense"] = Adam
        self.optimizers = {
            part: kinds[part](self.train, part, scale, self.damping[part]) for part in kinds
        }

    def adopt(self, ids: np.ndarray, parts: tuple[str, ...] = ("weights", "factors")) -> None:
        """Adjust the optimizer state of ids whose values were set from outside."""
        for part in parts:
            self.optimizers[part].adopt(*self.arrays(part), ids)

    def forget(self, kept: float) -> None:
        """Discount the optimizers' state, so that steps grow again."""
        for part in (*VALUES, "bias"):
            self.optimizers[part].forget(self.arrays(part)[1], kept)

    def start(self, ids: np.ndarray) -> None:
        """Initialize factors lazily, on an id's first use, so that unused ids stay zero."""
        new = self.table.start(ids, self.config.model.init_scale or 0.0, self.train.seed)
        if len(new):
            self.adopt(new, ("factors",))
            self.optimizers["factors"].after_update(self.table, new)

    def l2_and_noise(self, ids: np.ndarray, uses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return this step's L2 on the ids' weights and factors, and their noise scales."""
        found = _l2_and_noise(self.learned_l2.by_id, ids, uses, self.given_l2)
        return found[:NOISE], found[NOISE]

    def apply_dense(self, changes: np.ndarray) -> Step:
        """Begin a step by updating the dense weights. Pass the result to `apply`."""
        if self.steps[0] < self.warm_up:
            self.begin(*self.stage)
        self.steps += 1
        model, step = self.model, Step(int(self.steps[0]), self.optimizers)
        self._apply(step, "bias", FIRST_ID, changes[None, :1], NO_L2)
        self._apply(step, "dense", FIRST_ID, changes[None, 1 : model.trainable], self.dense_l2)
        model.dense[model.trainable :] += changes[model.trainable : -1]
        return step

    def apply(self, batch: RowGradients, step: Step) -> None:
        """Update the embedding rows of one table partition."""
        ids, l2 = batch.ids, batch.factors_l2
        if self.train.table_l2:
            # Lazy L2: apply the decay that has accumulated since a row was last used.
            idle_epochs = (step.number - self.last_l2_step[ids, 0]) / self.steps_per_epoch
            is_used = batch.uses > 0  # padding rows have no weight
            l2 += self.train.table_l2 * np.minimum(idle_epochs, 1) * is_used
            self.last_l2_step[ids] = step.number
        self._apply(step, "weights", ids, batch.weights, batch.weights_l2)
        self._apply(step, "factors", ids, batch.factors, l2)
        step.optimizers["factors"].after_update(self.table, ids)

    def squared_gradients(self) -> dict[str, np.ndarray]:
        """Return `RowOptimizer.squared_gradients` for the weights and for the factors."""
        return {
            part: self.optimizers[part].squared_gradients(self.arrays(part)[1]) for part in VALUES
        }

    def _apply(
        self, step: Step, part: str, ids: np.ndarray, gradients: np.ndarray, l2: np.ndarray
    ) -> None:
        if gradients.size:
            step.optimizers[part].apply(*self.arrays(part), ids, gradients, l2)

    def arrays(self, part: str) -> tuple[np.ndarray, np.ndarray]:
        """Return a part's values and its optimizer state."""
        if part in self.dense:
            return self.dense[part], self.dense_state[part]
        return self.table.arrays[part], self.table.arrays[f"{part}_state"]


@numba_kernel
def _l2_and_noise(
    learned: np.ndarray, ids: np.ndarray, uses: np.ndarray, given: np.ndarray
) -> np.ndarray:
    """Like the columns of `learned`, but with the given L2 added and scaled by each id's uses."""
    found = np.empty((3, len(ids)), np.float32)
    for index in range(len(ids)):
        row = np.uint32(ids[index])
        prefetch(learned, ids[min(index + 3 * PREFETCH_DISTANCE, len(ids) - 1)])
        for part in range(2):
            found[part, index] = uses[index] * (given[part] + learned[row, part])
        found[NOISE, index] = learned[row, NOISE]
    return found
