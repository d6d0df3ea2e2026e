"""xlearn_predict.py FOLDER: score FOLDER's training rows with the FFM that is saved there."""

import sys
from pathlib import Path

import xlearn

model, folder = xlearn.create_ffm(), sys.argv[1]
model.setTest(f"{folder}/train.ffm")
model.setSigmoid()
Path(f"{folder}/train.ffm.bin").unlink(missing_ok=True)  # its parsed copy, which new rows lack
model.predict(f"{folder}/model.ffm", f"{folder}/scores")
