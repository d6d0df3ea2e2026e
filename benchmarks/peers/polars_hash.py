"""polars_hash.py LOG OUTPUT: parse, hash and write, with no checks, counts, keys or shuffling."""

import json
import sys
import time

import polars as pl

started = time.perf_counter()
log = pl.scan_csv(sys.argv[1], separator="\t", infer_schema=False)
ids = (pl.exclude("click").hash() % 2**20).cast(pl.Int32)
log.select(pl.col("click").cast(pl.Int8), ids).sink_ipc(sys.argv[2])
print(json.dumps({"seconds": time.perf_counter() - started}))
