"""CatBoost, LightGBM and myFM at their defaults. Prints each one's test log loss or RMSE as JSON.

Arguments: the training file, the test file, the seed, and the numeric columns. The trees stop early
on a tenth of the training rows. myFM has 16 factors and 150 sweeps, and numbers in 16 quantiles.
"""

import json
import sys

import catboost
import lightgbm
import myfm
import numpy as np
import pandas as pd
import scipy.sparse
from sklearn.metrics import log_loss, root_mean_squared_error
from sklearn.preprocessing import OneHotEncoder

train, test = (pd.read_csv(path, dtype=str, keep_default_na=False) for path in sys.argv[1:3])
seed, numeric, count = int(sys.argv[3]), sys.argv[4:], len(train)
rows = pd.concat([train, test], ignore_index=True)
labels = rows.pop("y").astype(float).to_numpy()
binary = set(labels) == {0, 1}
rows[numeric] = rows[numeric].replace("", np.nan).astype(float)
flags = rows.pop("genres").str.get_dummies("|") if "genres" in rows else rows[[]]
texts = [name for name in rows if name not in numeric]
order = np.random.default_rng(seed).permutation(count)
stopping, fitting = order[: count // 10], order[count // 10 :]


def trees(name: str) -> np.ndarray:
    table = rows.astype(dict.fromkeys(texts, "category")).join(flags.add_prefix("flag_"))
    table.columns = [f"f{index}" for index in range(table.shape[1])]
    parts = (table.iloc[fitting], labels[fitting]), (table.iloc[stopping], labels[stopping])
    if name == "CatBoost":
        kind = catboost.CatBoostClassifier if binary else catboost.CatBoostRegressor
        categories = list(table.select_dtypes("category"))
        model = kind(random_seed=seed, verbose=0, allow_writing_files=False)
        model.fit(*parts[0], categories, eval_set=parts[1], early_stopping_rounds=50)
    else:
        kind = lightgbm.LGBMClassifier if binary else lightgbm.LGBMRegressor
        model = kind(n_estimators=5000, random_state=seed, verbose=-1)
        stop = lightgbm.early_stopping(50, verbose=False)
        model.fit(*parts[0], eval_set=[parts[1]], callbacks=[stop])
    return model.predict_proba(table[count:])[:, 1] if binary else model.predict(table[count:])


def bayesian_fm(name: str) -> np.ndarray:
    bins = {column: pd.qcut(rows[column], 16, duplicates="drop").cat.codes for column in numeric}
    table = rows.assign(**bins)
    encoder = OneHotEncoder(handle_unknown="ignore").fit(table[:count])
    shares = flags.div(flags.sum(axis=1).clip(lower=1), axis=0).to_numpy(float)
    matrix = scipy.sparse.hstack([encoder.transform(table), scipy.sparse.csr_matrix(shares)], "csr")
    groups = [size for size in (*map(len, encoder.categories_), flags.shape[1]) if size]
    model = (myfm.MyFMClassifier if binary else myfm.MyFMRegressor)(16, random_seed=seed)
    model.fit(matrix[:count], labels[:count], n_iter=150, group_shapes=groups)
    return (model.predict_proba if binary else model.predict)(matrix[count:])


peers, loss = (
    {"myFM": bayesian_fm, "LightGBM": trees, "CatBoost": trees},
    log_loss if binary else root_mean_squared_error,
)
print(json.dumps({name: loss(labels[count:], fit(name)) for name, fit in peers.items()}))
