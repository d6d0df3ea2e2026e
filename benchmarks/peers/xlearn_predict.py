"""xlearn_predict.py FOLDER: score FOLDER's training rows with the FFM that is saved there."""

import sys

import xlearn

model, folder = xlearn.create_ffm(), sys.argv[1]
model.setTest(f"{folder}/train.ffm")
model.setSigmoid()
model.predict(f"{folder}/model.ffm", f"{folder}/scores")
