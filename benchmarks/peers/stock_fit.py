"""stock_fit.py LAYER FOLDER: one epoch of our own layers under Keras's own `fit`."""

import json
import sys
import time

import keras
import numpy as np

import fm_layers

BATCH = 4096
data = np.load(f"{sys.argv[2]}/rows.npz")
layer = getattr(fm_layers, sys.argv[1])()
model = fm_layers.DeepXFM(int(data["sizes"].sum()), len(data["sizes"]), 16, layer, init_scale=0.01)
ends: list[float] = []
clock = keras.callbacks.LambdaCallback(
    on_train_batch_end=lambda *_, **__: ends.append(time.perf_counter())
)
model.compile(
    keras.optimizers.Adagrad(0.02, 1e-6), keras.losses.BinaryCrossentropy(from_logits=True)
)
model.fit(data["train_ids"], data["train_label"], BATCH, verbose=0, callbacks=[clock])
loss = model.evaluate(data["test_ids"], data["test_label"], BATCH, verbose=0)
print(json.dumps({"rows_per_second": BATCH / np.median(np.diff(ends)), "logloss": loss}))
