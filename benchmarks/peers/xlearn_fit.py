"""xlearn_fit.py fm|ffm FOLDER SETTINGS: train on FOLDER's text files, and score its test rows."""

import json
import sys
import time

import numpy as np
import xlearn

kind, folder, settings = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
model = xlearn.create_fm() if kind == "fm" else xlearn.create_ffm()
model.setTrain(f"{folder}/train.{kind}")
if not settings.pop("normalise"):
    model.disableNorm()
if "stop_window" in settings:
    model.setValidate(f"{folder}/validation.{kind}")
started = time.perf_counter()
model.fit({"task": "binary", "nthread": 2} | settings, f"{folder}/model.{kind}")
seconds = time.perf_counter() - started
model.setTest(f"{folder}/test.{kind}")
model.predict(f"{folder}/model.{kind}", f"{folder}/scores")
with open(f"{folder}/test.{kind}") as lines:
    signs = np.array([1 if line[0] == "1" else -1 for line in lines])
loss = np.logaddexp(0, -signs * np.loadtxt(f"{folder}/scores")).mean()
print("\n" + json.dumps({"seconds": seconds, "logloss": loss}), flush=True)
