"""The vocabulary lookup of an export (fingerprint to id), built from standard TensorFlow ops."""

from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from pipeline.features.fingerprints import MISSING
from pipeline.features.keys import FIRST_VOCABULARY_ID, UNKNOWN


class KeyIndex(tf.saved_model.experimental.TrackableResource):
    """One hash table for all fields, which is filled from a variable when the export is loaded.

    Each field's fingerprints are shifted by a salt, so that one op looks up several fields. A
    binary search in the variable would need no table, but takes several times as long.
    """

    def __init__(self, name: str, keys: Mapping[str, np.ndarray]) -> None:
        super().__init__()
        self._name = name
        salts = np.random.default_rng(0).integers(-(2**63), 2**63, len(keys))
        self._salts = dict(zip(keys, salts.tolist(), strict=True)).get
        self._sizes = tuple(map(len, keys.values()))
        salted = [np.append(MISSING, each) + self._salts(field) for field, each in keys.items()]
        self.keys = tf.Variable(np.concatenate(salted), trainable=False)
        _ = self.resource_handle  # create it now, outside any traced signature

    def _create_resource(self) -> tf.Tensor:
        return tf.raw_ops.HashTableV2(
            shared_name=self._name, key_dtype=tf.int64, value_dtype=tf.int32
        )

    def _initialize(self) -> None:
        ids = [
            tf.pad(tf.range(FIRST_VOCABULARY_ID, FIRST_VOCABULARY_ID + size), [[1, 0]])
            for size in self._sizes
        ]
        tf.raw_ops.LookupTableImportV2(
            table_handle=self.resource_handle, keys=self.keys, values=tf.concat(ids, 0)
        )

    def __call__(self, fields: Sequence[str], fingerprints: tf.Tensor) -> tf.Tensor:
        """Map fingerprints of shape `(fields, batch)` to ids within each field."""
        salts = np.array([[self._salts(field)] for field in fields])
        ids = tf.raw_ops.LookupTableFindV2(
            table_handle=self.resource_handle, keys=fingerprints + salts, default_value=UNKNOWN
        )
        ids.set_shape(fingerprints.shape)
        return ids
