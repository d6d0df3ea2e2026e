"""The `implicit` package's ALS and BPR, and EASE. Prints JSON.

`accuracy TRAIN.csv`: each one's top 10 by user, with the best of a few settings on a fifth of the
rows. `speed USERS ITEMS DIM`: the seconds that its batched `recommend` takes.
"""

import json
import sys
import time
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
from implicit.cpu.als import AlternatingLeastSquares
from implicit.cpu.bpr import BayesianPersonalizedRanking
from threadpoolctl import threadpool_limits


def ease(penalty: float, matrix: Any) -> np.ndarray:
    """Steck 2019, solved among the users, who are fewer than the items."""
    plays = matrix.toarray()
    solved = np.linalg.solve(plays @ plays.T + penalty * np.eye(len(plays)), plays)
    diagonal = (plays * solved).sum(axis=0)
    scores = (plays @ plays.T @ solved - plays * diagonal) / (1 - diagonal)
    return np.argsort(np.where(plays > 0, np.inf, -scores), axis=1)[:, :10]


def fitted(kind: Any, settings: dict[str, Any], matrix: Any) -> np.ndarray:
    model = kind(factors=64, random_state=0, **settings)
    model.fit(matrix, show_progress=False)
    return model.recommend(np.arange(matrix.shape[0]), matrix, N=10)[0]


def accuracy(path: str) -> dict[str, Any]:
    log = pd.read_csv(path)
    (rows, users), (columns, items) = (pd.factorize(log[name]) for name in log.columns[:2])
    held = np.random.default_rng(0).random(len(log)) < 0.2
    train, validation = (
        scipy.sparse.csr_matrix(
            (np.ones(k.sum(), "f"), (rows[k], columns[k])), (len(users), len(items))
        )
        for k in (~held, held)
    )
    als = [{"alpha": a, "regularization": r * a} for a in (2, 4, 10) for r in (4, 7, 10)]
    bpr = [{"regularization": r, "iterations": n} for r in (0.003, 0.01, 0.03) for n in (100, 300)]
    candidates = {
        "ALS": [partial(fitted, AlternatingLeastSquares, each) for each in als],
        "BPR": [partial(fitted, BayesianPersonalizedRanking, each) for each in bpr],
        "EASE": [partial(ease, penalty) for penalty in (50, 100, 200, 500)],
    }

    def gain(fit: Any) -> float:
        hits = np.take_along_axis(validation.toarray(), fit(train), 1)
        ideal = np.cumsum(discounts := 1 / np.log2(np.arange(2, 12)))
        return float((hits @ discounts / ideal[validation.getnnz(1).clip(1, 10) - 1]).mean())

    tops = {name: max(fits, key=gain)(train + validation) for name, fits in candidates.items()}
    return {
        name: dict(zip(users.tolist(), items.to_numpy()[top].tolist(), strict=True))
        for name, top in tops.items()
    }


def speed(users: int, items: int, dim: int) -> float:
    random, model = np.random.default_rng(0), AlternatingLeastSquares(factors=dim)
    model.user_factors, model.item_factors = (
        random.standard_normal((n, dim), "f") for n in (users, items)
    )
    seen = scipy.sparse.random(users, items, 10 / items, "csr", "f", random)
    started = time.perf_counter()
    model.recommend(np.arange(users), seen, N=10)
    return time.perf_counter() - started


if __name__ == "__main__":
    part, *given = sys.argv[1:]
    with threadpool_limits(1, "blas"):  # as the package asks: it has threads of its own
        print(json.dumps(accuracy(*given) if part == "accuracy" else speed(*map(int, given))))
