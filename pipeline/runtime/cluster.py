"""Communication between the workers of distributed training, through `tf.distribute`."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from pipeline.errors import UserError
from pipeline.runtime import rendezvous
from pipeline.runtime.libraries import tf

WORD_BYTES = 8  # messages travel as int64, and each array is padded to whole words


def _word_count(size: int) -> int:
    return (size + WORD_BYTES - 1) // WORD_BYTES


class Cluster:
    """Data-parallel workers: each holds the whole model and trains on its own blocks.

    Without `TF_CONFIG` there is one worker, and nothing is exchanged.
    """

    def __init__(self, size: int = 1, index: int = 0, collective: Any = None) -> None:
        self.size, self.index, self._collective = size, index, collective
        self.bytes_sent = 0

    @property
    def is_chief(self) -> bool:
        return self.index == 0

    def all_gather(self, value: Any) -> list[Any]:
        """Gather a JSON value from every worker, the chief's first. This is also a barrier."""
        if self.size == 1:
            return [value]
        own = {"text": np.frombuffer(json.dumps(value).encode(), np.uint8)}
        return [json.loads(theirs["text"].tobytes()) for theirs in self.exchange_arrays(own)]

    @contextmanager
    def chief_first(self) -> Iterator[None]:
        """Run the block on the chief first. The other workers follow, or fail if it failed."""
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

    def exchange_arrays(self, arrays: dict[str, np.ndarray]) -> list[dict[str, np.ndarray]]:
        """Gather named arrays from every worker. Only their first dimension may differ."""
        lengths = np.array([len(array) for array in arrays.values()], np.int64)
        gathered = []
        for message in self._exchange([lengths, *arrays.values()]):
            offset, received = lengths.nbytes, {}
            received_lengths = message[:offset].view(np.int64)
            for (name, local), length in zip(arrays.items(), received_lengths, strict=True):
                size = length * local.itemsize * int(np.prod(local.shape[1:]))
                values = message[offset : offset + size].view(local.dtype)
                received[name] = values.reshape(length, *local.shape[1:])
                offset += _word_count(size) * WORD_BYTES
            gathered.append(received)
        return gathered

    def _exchange(self, parts: list[np.ndarray]) -> list[np.ndarray]:
        """Gather each worker's bytes. The collective concatenates, so each has a length prefix."""
        from pipeline.runtime import simd, xla  # slow imports that a single worker does not need

        starts = np.cumsum([1, *(_word_count(part.nbytes) for part in parts)])
        words = simd.aligned_zeros((starts[-1],), np.int64)
        words[0] = len(words)
        self.bytes_sent += words.nbytes
        for start, part in zip(starts, parts, strict=False):
            words[start:].view(np.uint8)[: part.nbytes] = part.ravel().view(np.uint8)
        try:
            joined = xla.as_array(self._collective(xla.view(words)))
        except tf.errors.OpError:
            raise UserError(
                "lost contact with another worker. Start all workers again; they resume from the "
                "last checkpoint"
            ) from None
        messages = []
        while len(joined):
            messages.append(joined[1 : joined[0]].view(np.uint8))
            joined = joined[joined[0] :]
        return messages


ONE_WORKER = Cluster()


@cache
def join_cluster() -> Cluster:
    """Join the cluster in `TF_CONFIG`. Call this before TensorFlow runs its first op."""
    addresses, index = rendezvous.workers()
    if len(addresses) == 1:
        return ONE_WORKER
    task = {"task_type": "worker", "task_id": index, "rpc_layer": "grpc"}
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec({"worker": addresses}), num_accelerators={"GPU": 0}, **task
    )
    rendezvous.wait_for_workers(addresses, index)
    strategy = tf.distribute.MultiWorkerMirroredStrategy(resolver)
    if strategy.num_replicas_in_sync != len(addresses):
        raise UserError("run one worker per GPU, and give each its own CUDA_VISIBLE_DEVICES")

    @tf.function(input_signature=[tf.TensorSpec([None], tf.int64)], autograph=False)
    def all_gather(words: tf.Tensor) -> tf.Tensor:
        replica = tf.distribute.get_replica_context
        gathered = strategy.run(lambda: replica().all_gather(tf.identity(words), axis=0))
        return strategy.experimental_local_results(gathered)[0]

    return Cluster(len(addresses), index, all_gather.get_concrete_function())
