"""row_beam.py LOG OUTPUT: the usual Beam job, which makes one `tf.train.Example` at a time."""

import json
import math
import sys
import time
import zlib

import apache_beam as beam
import tensorflow as tf


def encode(line: str) -> bytes:
    label, *cells = line.split("\t")
    example = tf.train.Example()
    example.features.feature["label"].float_list.value.append(float(label))
    for index, cell in enumerate(cells):
        token = str(int(math.log2(2 + int(cell)))) if cell and index < 13 else cell
        row = zlib.crc32(f"{index}={token}".encode()) % 2**20
        example.features.feature[f"f{index}"].int64_list.value.append(row)
    return bytes(example.SerializeToString())


started = time.perf_counter()
with beam.Pipeline("FnApiRunner") as pipeline:
    lines = pipeline | beam.io.ReadFromText(sys.argv[1], skip_header_lines=1)
    _ = lines | beam.Map(encode) | beam.io.WriteToTFRecord(sys.argv[2])
print(json.dumps({"seconds": time.perf_counter() - started}))
