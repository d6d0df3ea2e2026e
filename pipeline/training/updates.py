"""Applying a batch's gradients to the model."""

from typing import NamedTuple

import numpy as np

from pipeline.config import Config
from pipeline.model import kernels
from pipeline.model.model import Model
from pipeline.model.table import VALUES
from pipeline.runtime.libraries import compiled
from pipeline.training.optimizers.adam import Adam
from pipeline.training.priors import Priors

FIRST_ID, NO_PENALTY = np.zeros(1, np.int32), np.zeros(1, np.float32)
WARMUP_STEPS = 200


class Update(NamedTuple):
    """What one batch asks for: gradients summed over each distinct id, and the dense part."""

    ids: np.ndarray
    uses: np.ndarray  # (ids, 1): weighted occurrences, for L2
    weights: np.ndarray
    factors: np.ndarray
    dense: np.ndarray  # gradients, then changes to the untrained variables, then the loss


class Updater:
    """The optimizers and their state. Dense weights always use Adam, except the bias."""

    def __init__(self, model: Model, config: Config, rows: int, batch_size: int) -> None:
        self.model, self.table, self.config, self.train = model, model.table, config, config.train
        self.steps, self.steps_per_epoch = np.zeros(1, np.int64), -(-rows // batch_size)
        # A large batch of wide rows needs smaller steps until the accumulators have grown.
        self.damping = max(batch_size * model.row_width / 5000, 1.0)
        self.begin(0)
        assert model.variables[0] is model.head.bias
        trainable = model.dense[None, : model.trainable]
        self.dense = {"bias": trainable[:, :1], "dense": trainable[:, 1:]}
        self.priors = Priors(model, self.train.learned_penalties or [], rows)
        dense_l2 = config.model.entry.dense_l2 if 1 in self.priors.parts else 0
        self.dense_l2 = np.array([dense_l2 / self.steps_per_epoch], np.float32)
        self.state = {"steps": self.steps} | self.priors.state
        for part, rule in self.rules.items():
            width = rule.state_width((self.table.arrays | self.dense)[part].shape[1])
            if part in self.dense:
                self.state[f"{part}_state"] = np.zeros((1, width), np.float32)
            else:
                self.table.add(f"{part}_state", width)
        if self.train.table_l2:
            self.table.add("waiting_since", 1, np.int64)

    def begin(self, epoch: int, scale: float = 1) -> None:
        """An adaptive optimizer's first steps are its largest, and every common feature of a
        batch takes one in the same direction. Starting gently keeps them from overshooting."""
        self.stage = epoch, scale
        scale *= min((int(self.steps[0]) + 1) / WARMUP_STEPS, 1) * self.train.decay**epoch
        kinds = dict.fromkeys(["weights", "factors", "bias"], self.config.optimizer)
        kinds["dense"] = Adam
        self.rules = {part: kinds[part](self.train, part, scale, self.damping) for part in kinds}

    def adopt(self, ids: np.ndarray, parts: tuple[str, ...] = ("weights", "factors")) -> None:
        """Take over ids that have just been given values."""
        for part in parts:
            self.rules[part].adopt(*self._arrays(part), ids)

    def start(self, ids: np.ndarray) -> None:
        """Ids get random factors when first used, so those never used add no noise."""
        new = self.table.start(ids, self.config.model.init_scale or 0.0, self.train.seed)
        self.adopt(new, ("factors",))
        self.rules["factors"].after_update(self.table, new)

    def apply(self, update: Update) -> None:
        model, ids, uses = self.model, update.ids, update.uses.ravel()
        if self.steps[0] < WARMUP_STEPS:
            self.begin(*self.stage)
        self.steps += 1
        for_weights, for_factors = self._penalties(ids, uses)
        self._apply("weights", ids, update.weights, for_weights)
        self._apply("factors", ids, update.factors, for_factors)
        self.rules["factors"].after_update(self.table, ids)
        self._apply("bias", FIRST_ID, update.dense[None, :1], NO_PENALTY)
        self._apply("dense", FIRST_ID, update.dense[None, 1 : model.trainable], self.dense_l2)
        model.dense[model.trainable :] += update.dense[model.trainable : -1]

    def squared_gradients(self) -> list[np.ndarray]:
        """For the weights and the factors, each id's sum so far, as a mean over its numbers."""
        return [self.rules[part].squared_gradients(self._arrays(part)[1]) for part in VALUES]

    def _penalties(self, ids: np.ndarray, uses: np.ndarray) -> np.ndarray:
        """The L2 on the weights of these ids in this step, and on their factors."""
        given = np.array([self.train.linear_l2 or 0, self.train.l2 or 0], np.float32)
        penalties = _times_uses(self.priors.by_id, ids, uses, given)
        if self.train.table_l2:
            # Every id owes its share on every step, and pays when it is next in a batch.
            paid_until = self.table.arrays["waiting_since"]
            waited = (self.steps - paid_until[ids, 0]) / self.steps_per_epoch
            penalties[1] += self.train.table_l2 * np.minimum(waited, 1) * (uses > 0)
            paid_until[ids] = self.steps
        return penalties

    def _apply(self, part: str, ids: np.ndarray, gradients: np.ndarray, l2: np.ndarray) -> None:
        if gradients.size:
            self.rules[part].apply(*self._arrays(part), ids, gradients, l2)

    def _arrays(self, part: str) -> tuple[np.ndarray, np.ndarray]:
        """A part's values and state."""
        if part in self.dense:
            return self.dense[part], self.state[f"{part}_state"]
        return self.table.arrays[part], self.table.arrays[f"{part}_state"]


@compiled
def _times_uses(
    learned: np.ndarray, ids: np.ndarray, uses: np.ndarray, given: np.ndarray
) -> np.ndarray:
    penalties = np.empty((2, len(ids)), np.float32)
    for index in range(len(ids)):
        for part in range(2):
            penalties[part, index] = uses[index] * (given[part] + learned[ids[index], part])
    return penalties


def merge(updates: list[Update], trainable: int) -> Update:
    """The update of one batch made of several workers' batches."""
    ids, indices = np.unique(np.concatenate([each.ids for each in updates]), return_inverse=True)
    sums = []
    for parts in zip(*(update[1:4] for update in updates), strict=True):
        sums.append(np.empty((len(ids), parts[0].shape[1]), np.float32))
        kernels.sum_by_index(np.concatenate(parts), indices.astype(np.int32), sums[-1])
    dense = np.sum([update.dense for update in updates], axis=0)
    dense[trainable:-1] /= max(sum(len(update.ids) > 0 for update in updates), 1)
    return Update(ids, sums[0], sums[1], sums[2], dense)
