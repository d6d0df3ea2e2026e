"""stock_fit.py LAYER FOLDER [ROWS]: one epoch of our own layers under Keras's own `fit`."""

import json
import sys
import time

import keras
import numpy as np

import fm_layers

BATCH = 4096
data, rows = np.load(f"{sys.argv[2]}/rows.npz"), slice(int(sys.argv[3]) if sys.argv[3:] else None)
layer = getattr(fm_layers, sys.argv[1])()
dim = 4 if sys.argv[1] == "FFM" else 16
model = fm_layers.DeepXFM(int(data["sizes"].sum()), len(data["sizes"]), dim, layer, init_scale=0.01)
ends: list[float] = []
clock = keras.callbacks.LambdaCallback(
    on_train_batch_end=lambda *_, **__: ends.append(time.perf_counter())
)
model.compile(
    keras.optimizers.Adagrad(0.02, 1e-6), keras.losses.BinaryCrossentropy(from_logits=True)
)
model.fit(data["train_ids"][rows], data["train_label"][rows], BATCH, verbose=0, callbacks=[clock])
loss = model.evaluate(data["test_ids"][rows], data["test_label"][rows], BATCH, verbose=0)
print(json.dumps({"rows_per_second": BATCH / np.median(np.diff(ends)), "logloss": loss}))
