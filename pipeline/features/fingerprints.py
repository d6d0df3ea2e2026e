"""Hashes text to 63-bit fingerprints. Every stored model depends on these exact values."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from pipeline.runtime.libraries import tf

# Fingerprints of "", "true" and "false", and of the spellings `True` (pandas) and `TRUE` (Excel).
MISSING = 1936946117179621456
BOOLEANS = {
    8572766038233537570: (7628988648237865897, 3964145480367437481),
    3372626016653902757: (2584949074918387455, 351036175681170151),
}


def as_tensor(cells: pa.Array) -> tf.Tensor:
    """Convert Arrow cells to a float32 or string tensor, without a Python object per string."""
    if not pa.types.is_string(cells.type):
        return tf.constant(cells.cast(pa.float32()).to_numpy())
    if not len(cells):
        return tf.constant([], tf.string)
    _, offsets, data = cells.buffers()
    bounds = np.frombuffer(offsets, np.int32, len(cells) + 1, 4 * cells.offset)
    return tf.raw_ops.Substr(input=data.to_pybytes(), pos=bounds[:-1], len=np.diff(bounds))


def fingerprint(text: tf.Tensor) -> tf.Tensor:
    """Return the FarmHash of each string, after normalizing what tools rewrite silently.

    ` 7`, `7.0` and `7` have the same fingerprint, as do `True`, `TRUE` and `true`.
    """
    plain = tf.strings.regex_replace(
        tf.strings.strip(text), r"^(0|-?[1-9]\d*)\.0+$", r"\1", replace_global=False
    )
    hashes = tf.strings.to_hash_bucket_fast(plain, 2**63 - 1)
    for lower, (title, upper) in BOOLEANS.items():
        hashes = tf.where(
            (hashes == title) | (hashes == upper), tf.constant(lower, tf.int64), hashes
        )
    return hashes
