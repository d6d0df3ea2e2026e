"""Workers that train one model together, through `tf.distribute`."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import tensorflow as tf

from pipeline.errors import UserError
from pipeline.training.updates import Update, merge


class Cluster:
    """Every worker holds the whole model and applies the same merged updates.

    With no `TF_CONFIG` there is one worker, and nothing is exchanged.
    """

    def __init__(self, size: int = 1, index: int = 0, collective: Any = None) -> None:
        self.size, self.index, self._collective = size, index, collective
        self.bytes_sent = self.steps = 0

    @property
    def is_chief(self) -> bool:
        return self.index == 0

    def all_gather(self, value: Any) -> list[Any]:
        """Every worker's JSON value, the chief's first. All wait here for each other."""
        if self.size == 1:
            return [value]
        return [json.loads(message) for message in self._exchange(json.dumps(value).encode())]

    @contextmanager
    def chief_first(self) -> Iterator[None]:
        """The other workers enter when the chief has left, and fail if it failed."""
        if not self.is_chief and (failure := self.all_gather(None)[0]):
            raise UserError(f"the chief failed: {failure}")
        try:
            yield
        except UserError as error:
            if self.is_chief:
                self.all_gather(str(error))
            raise
        if self.is_chief:
            self.all_gather(None)

    def combine(self, update: Update, trainable: int) -> Update:
        """Add up the workers' updates. Only ids that some batch touched are sent."""
        if self.size == 1:
            return update
        message = b"".join(
            [np.int32(len(update.ids)).tobytes(), *(part.tobytes() for part in update)]
        )
        self.bytes_sent, self.steps = self.bytes_sent + len(message), self.steps + 1
        return merge([_decode(other, update) for other in self._exchange(message)], trainable)

    def _exchange(self, message: bytes) -> list[bytes]:
        # Collectives carry numbers, and join them with no mark between the workers' parts.
        framed = np.int64(len(message)).tobytes() + message + bytes(-len(message) % 8)
        try:
            joined = self._collective(tf.constant(np.frombuffer(framed, np.int64))).numpy()
        except tf.errors.OpError:
            raise UserError(
                "lost contact with another worker. Start all workers again; they resume from the "
                "last checkpoint"
            ) from None
        messages = []
        while len(joined):
            words = -(-joined[0] // 8)
            messages.append(joined[1 : 1 + words].tobytes()[: joined[0]])
            joined = joined[1 + words :]
        return messages


def _decode(message: bytes, like: Update) -> Update:
    count = int(np.frombuffer(message, np.int32, 1)[0])
    parts, offset = [], 4
    for name, part in like._asdict().items():
        shape = part.shape if name == "dense" else (count, *part.shape[1:])
        parts.append(np.frombuffer(message, part.dtype, int(np.prod(shape)), offset).reshape(shape))
        offset += parts[-1].nbytes
    return Update(*parts)


@cache
def join_cluster() -> Cluster:
    """The cluster in `TF_CONFIG`. Call this before TensorFlow runs its first op."""
    if not os.environ.get("TF_CONFIG"):
        return Cluster()
    try:
        described = json.loads(os.environ["TF_CONFIG"])
        jobs, task = described["cluster"], described["task"]
        tasks = [
            (job, index) for job in ("chief", "worker") for index in range(len(jobs.get(job, [])))
        ]
        index = tasks.index((task["type"], task["index"]))
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UserError(
            'TF_CONFIG should look like {"cluster": {"worker": ["host1:2222", "host2:2222"]}, '
            '"task": {"type": "worker", "index": 0}}'
        ) from None
    if len(tasks) == 1:
        return Cluster()
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    if strategy.num_replicas_in_sync != len(tasks):
        raise UserError("run one worker per GPU, and give each its own CUDA_VISIBLE_DEVICES")

    @tf.function(input_signature=[tf.TensorSpec([None], tf.int64)], autograph=False)
    def all_gather(words: tf.Tensor) -> tf.Tensor:
        replica = tf.distribute.get_replica_context
        gathered = strategy.run(lambda: replica().all_gather(tf.identity(words), axis=0))
        return strategy.experimental_local_results(gathered)[0]

    return Cluster(len(tasks), index, all_gather.get_concrete_function())
