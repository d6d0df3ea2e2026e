"""deepctr_fit.py MODEL FOLDER: one epoch on FOLDER's arrays, with DeepCTR's fastest settings."""

import json
import sys
import time
from unittest import mock

import numpy as np
import tf_keras

with mock.patch("threading.Thread"):  # on import it would look up its latest version online
    from deepctr import models
    from deepctr.feature_column import SparseFeat

BATCH = 4096
name, folder = sys.argv[1:]
data = np.load(f"{folder}/rows.npz")
columns = [SparseFeat(f"f{index}", int(size), 16) for index, size in enumerate(data["sizes"])]
no_l2 = {"l2_reg_linear": 0, "l2_reg_embedding": 0}  # with it, every step visits the whole table
model = {
    "deepfm": lambda: models.DeepFM(columns, columns, dnn_hidden_units=(256, 128), **no_l2),
    "nfm": lambda: models.NFM(columns, columns, dnn_hidden_units=(64,), **no_l2),
    "afm": lambda: models.AFM(columns, columns, attention_factor=16, **no_l2),
}[name]()
train, test = (list((data[f"{split}_ids"] - data["offsets"]).T) for split in ("train", "test"))
ends: list[float] = []
clock = tf_keras.callbacks.LambdaCallback(
    on_train_batch_end=lambda *_: ends.append(time.perf_counter())
)
model.compile(tf_keras.optimizers.legacy.Adagrad(0.05, 1e-6), "binary_crossentropy")
model.fit(train, data["train_label"], batch_size=BATCH, verbose=0, callbacks=[clock])
loss = model.evaluate(test, data["test_label"], batch_size=BATCH, verbose=0)
print(json.dumps({"rows_per_second": BATCH / np.median(np.diff(ends)), "logloss": loss}))
