"""The base class of the scikit-learn estimators."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from sklearn.base import BaseEstimator
from sklearn.utils import check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from pipeline.arguments import as_frame
from pipeline.config import Config, load_config
from pipeline.config.loading import changed, to_yaml
from pipeline.errors import UserError
from pipeline.estimators import columns
from pipeline.estimators.fitted import Fitted
from pipeline.reading import frames
from pipeline.runtime import files
from pipeline.runtime.console import quiet
from pipeline.runtime.process import library_settings

MIN_VALIDATION_ROWS = 10  # fewer are too noisy for early stopping, so none are held out


class InputError(UserError, ValueError):
    """A `UserError` that is also a `ValueError`, as scikit-learn expects."""


class XFM(BaseEstimator):
    """A factorization machine trained on data in memory.

    A parameter that is None is chosen from the data.

    Args:
        interaction: the interaction's name, as in `model.interaction`.
        dim: the embedding dimension.
        deep: True to add a tower, or the widths of its layers.
        fields: maps a column to a type such as "numeric", to a field's settings, or to None to
            leave it out. Other columns are inferred as by `xfm init`.
        group: the column of X that holds each row's query or user.
        epochs: as in `train.epochs`.
        learning_rate: as in `train.learning_rate`.
        l2: the L2 strength, as in `train.l2`.
        validation_fraction: the share of rows held out for early stopping. The model is then refit
            on them.
        settings: other config keys, such as {"train.optimizer": "ftrl"}.
        random_state: the seed for the split and the training.
        verbose: whether to print progress, as `xfm run` does.
    """

    objective = "logistic"
    _from_frame: list[str]  # the columns, if it was fitted on a DataFrame

    def __init__(
        self,
        interaction: str = "fm",
        dim: int | None = None,
        deep: bool | Sequence[int] = False,
        fields: Mapping[str, Any] | None = None,
        group: str | None = None,
        epochs: int | None = None,
        learning_rate: float | None = None,
        l2: float | None = None,
        validation_fraction: float = 0.1,
        settings: Mapping[str, Any] | None = None,
        random_state: Any = 0,
        verbose: bool = False,
    ) -> None:
        self.interaction, self.dim, self.deep = interaction, dim, deep
        self.fields, self.group, self.validation_fraction = fields, group, validation_fraction
        self.epochs, self.learning_rate, self.l2 = epochs, learning_rate, l2
        self.settings, self.random_state, self.verbose = settings, random_state, verbose

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = tags.target_tags.required = True
        return tags

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, eval_set: Any = None, groups: Any = None
    ) -> Self:
        """Train the model.

        Args:
            X: a DataFrame, a list of dicts, an array or a sparse matrix.
            y: each row's label.
            sample_weight: each row's weight.
            eval_set: `(X, y)` or `(X, y, groups)` for early stopping, in place of held-out rows.
            groups: each row's query or user.

        Returns:
            The fitted estimator.
        """
        return self._learn(X, y, sample_weight, groups, eval_set)

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Learn more rows, as `xfm update` does, together with a replay of the earlier ones.

        The first call is like `fit`, and fixes the fields. Rows that were given before are not
        learned twice.

        Args:
            X: rows with the same columns each time.
            y: each row's label.
            sample_weight: each row's weight, if earlier calls had weights.
            groups: each row's query or user, if earlier calls had them.

        Returns:
            The fitted estimator.
        """
        self._learn(X, y, sample_weight, groups, earlier=getattr(self, "model_", None))
        self.model_.is_incremental = True
        return self

    def _learn(
        self,
        X: Any,
        y: Any,
        sample_weight: Any,
        groups: Any,
        eval_set: Any = None,
        earlier: Fitted | None = None,
    ) -> Self:
        if y is None:
            raise InputError(
                f"{type(self).__name__} requires y to be passed, but the target y is None"
            )
        with self._sklearn_context(), TemporaryDirectory() as folder:
            rows = self._validate_X(X, reset=not earlier)
            table = columns.as_table(rows)
            targets = self._targets(rows, y, sample_weight, groups, reset=not earlier)
            taken = {name.casefold() for name in table.column_names}
            given = {"label": y, "weight": sample_weight, "group": groups}
            names = {key: _unique_name(given[key], key, taken) for key in targets}
            if earlier:
                names = self._target_names(earlier.config, targets)

            def save_split(split: str, table: pa.Table, targets: dict[str, Any]) -> str:
                for key, name in names.items():
                    table = table.append_column(name, targets.get(key, pa.repeat(1, len(table))))
                return frames.save(table, f"{folder}/{split}.parquet")

            data = {"group": self.group, **names, "train": save_split("train", table, targets)}
            if eval_set is not None:
                data["validation"] = save_split(
                    "validation", *self._read_eval_set(eval_set, groups)
                )
            if earlier:
                settings: dict[str, Any] = {"workdir": folder, "data.train": data["train"]}
                config = changed(earlier.config, settings | self._split_of_update(earlier, table))
            else:
                config = self._first_config(folder, data, rows, table, targets.get("group"))
            self.model_ = Fitted(config, table, earlier)
        has_validation = config.data.split.validation or config.data.validation
        if (
            self.validation_fraction
            and not has_validation
            and "data.split.validation" not in (self.settings or {})
        ):
            self.model_.fault = (
                f"{len(table):,} rows are too few to hold any out, so the model is not validated. "
                "Give more, or set validation_fraction=0"
            )
        if self.model_.fault:
            warnings.warn(self.model_.fault, stacklevel=2)
        self.metrics_ = (self.model_.entry.metrics or {})["validation"]
        return self

    def _read_eval_set(self, eval_set: Any, groups: Any) -> tuple[pa.Table, dict[str, pa.Array]]:
        """Return the table and targets of `eval_set`, which may be in a list as in LightGBM."""
        X, y, *more = eval_set[-1] if isinstance(eval_set[0], tuple) else eval_set
        if bool(more) != (groups is not None):
            raise UserError("eval_set needs groups, as (X, y, groups), if and only if fit has them")
        rows = self._validate_X(X, reset=False)
        return columns.as_table(rows), self._targets(rows, y, None, next(iter(more), None), False)

    def _target_names(self, config: Config, targets: dict[str, Any]) -> dict[str, str]:
        """Return the columns under which the first training got its labels, weights and groups."""
        data = config.data
        names = {"label": data.label, "weight": data.weight, "group": not self.group and data.group}
        for key, argument in (("weight", "sample_weight"), ("group", "groups")):
            if bool(names[key]) != (key in targets) and not (key == "group" and self.group):
                raise UserError(f"partial_fit needs {argument} in every call, or in none")
        return {key: name for key, name in names.items() if name}

    def _split_of_update(self, earlier: Fitted, table: pa.Table) -> dict[str, Any]:
        """Return settings that start to hold rows out, if the first rows were too few for that."""
        share = earlier.config.data.split.validation
        if len(table) * self.validation_fraction >= MIN_VALIDATION_ROWS:
            share = share or self.validation_fraction
        return {"data.split.validation": share, "data.validation": None}

    def _first_config(
        self, folder: str, data: dict[str, Any], rows: Any, table: pa.Table, groups: Any
    ) -> Config:
        unused = [self.group] if self.group and self.group not in (self.fields or {}) else []
        fields = columns.fields_for(rows, table, str(data["train"]), self.fields or {}, unused)
        keys = table[self.group] if self.group in table.column_names else groups
        units = len(table) if keys is None else 2 * len(keys.unique())
        skip_validation = units * self.validation_fraction < MIN_VALIDATION_ROWS
        seed = self.random_state
        if not isinstance(seed, int | np.integer):
            seed = check_random_state(seed).randint(2**31)
        split = {
            "validation": 0 if skip_validation else self.validation_fraction,
            "test": 0,
            "seed": seed,
        }
        deep = None
        if self.deep:
            deep = {} if self.deep is True else {"layers": self.deep}
        train = {
            "epochs": self.epochs,
            "learning_rate": self.learning_rate,
            "l2": self.l2,
            "seed": seed,
        }
        config = load_config(
            {
                "workdir": folder,
                "data": data | {"split": split, "max_bad_share": 0},
                "fields": fields,
                "model": {"interaction": self.interaction, "dim": self.dim, "deep": deep},
                "train": train | {"objective": self.objective},
            }
        )
        return changed(config, self.settings or {})

    def _validate_X(self, X: Any, reset: bool) -> Any:
        """Validate X, and convert it to the form seen in `fit`: a DataFrame or a matrix."""
        if (isinstance(X, list) and X and isinstance(X[0], Mapping)) or hasattr(X, "to_pandas"):
            X = as_frame(X)
        if not isinstance(X, pd.DataFrame):
            if not reset and self._from_frame:
                return pd.DataFrame(
                    validate_data(self, X, reset=False, dtype=None, ensure_all_finite=False),
                    columns=self._from_frame,
                )
            if reset:
                self._from_frame = []
            return validate_data(
                self, X, reset=reset, accept_sparse="csr", ensure_all_finite="allow-nan"
            )
        if reset:
            self._from_frame = list(map(str, X.columns))
        elif not self._from_frame:
            return self._validate_X(X.to_numpy(), reset)
        if reset or set(X.columns) != set(getattr(self, "feature_names_in_", ())):
            validate_data(self, X, reset=reset, skip_check_array=True)
        return X

    def _targets(
        self, rows: Any, y: Any, weights: Any, groups: Any, reset: bool
    ) -> dict[str, pa.Array]:
        y = column_or_1d(y, warn=True)
        check_consistent_length(rows, y, weights, groups)
        targets = {"label": pa.array(self._labels(y, reset))}
        if weights is not None:
            weights = check_array(weights, ensure_2d=False, dtype=float, input_name="sample_weight")
            if weights.ndim != 1 or not weights.any():
                raise UserError("sample_weight needs one weight for each row, and not all zero")
            targets["weight"] = pa.array(weights)
            y = y[weights != 0]
        if reset and (y == y[:1]).all():
            raise UserError("y has only one class or value, so there is nothing to learn")
        return targets | ({} if groups is None else {"group": frames.as_array(pd.Series(groups))})

    def _labels(self, y: np.ndarray, reset: bool) -> np.ndarray:
        return np.asarray(check_array(y, ensure_2d=False, dtype=float, input_name="y"))

    @contextmanager
    def _sklearn_context(self) -> Iterator[None]:
        """Silence progress unless `verbose`, and raise user errors as `ValueError`."""
        try:
            with quiet(not self.verbose), library_settings():
                yield
        except UserError as error:
            raise InputError(str(error)) from None

    def _scores(self, X: Any) -> np.ndarray:
        check_is_fitted(self, "model_")
        with self._sklearn_context():
            return self.model_.predict(columns.as_table(self._validate_X(X, reset=False)))

    def explain(self, X: Any) -> pd.DataFrame:
        """Split each row's logit into the contributions of its fields and field pairs.

        Args:
            X: rows with the same columns as in `fit`.

        Returns:
            One row per term, with the same columns as `api.explain`.
        """
        check_is_fitted(self, "model_")
        with self._sklearn_context():
            rows = self._validate_X(X, reset=False)
            table = columns.as_table(rows)
            index = rows.index if isinstance(rows, pd.DataFrame) else range(len(table))
            return self.model_.explain(self.model_.read_table(table), index)

    def vectors(self) -> pd.DataFrame:
        """Return the learned embeddings.

        Returns:
            The linear weight and the factors of each value, indexed by field and value.
        """
        check_is_fitted(self, "model_")
        return self.model_.vectors()

    def export(self, folder: Any) -> str:
        """Write and verify a SavedModel.

        Args:
            folder: a new or empty folder, such as `models/ads/1`.

        Returns:
            The folder.
        """
        check_is_fitted(self, "model_")
        with self._sklearn_context():
            self.model_.write(str(folder))
        return str(folder)

    def to_config(self, train: Any, save: Any = None, **data: Any) -> Config:
        """Build the config that trains this model on files with the same columns.

        Args:
            train: a file, folder or glob, or a list of them.
            save: a YAML file to write it to.
            data: other keys of `data`, such as `label` if y had no name.

        Returns:
            The config.
        """
        check_is_fitted(self, "model_")
        settings = self.model_.config.model_dump(exclude_defaults=True, exclude={"name"})
        kept = {
            key: value
            for key, value in settings["data"].items()
            if key not in ("validation", "max_bad_share")
        }
        settings |= {
            "workdir": "runs",
            "data": kept | self._label_settings() | {"train": train} | data,
        }
        if save is None:
            return load_config(settings)
        text = to_yaml(load_config(settings), everything=False)
        # Drop the first line, `name`, so that the run is named after the file.
        files.write_bytes(str(save), text.partition("\n")[2].encode())
        return load_config(save)

    def _label_settings(self) -> dict[str, Any]:
        return {}


def _unique_name(given: Any, default: str, taken: set[str]) -> str:
    """Choose an unused column name. A Series keeps its name, so `to_config` matches its files."""
    name = given.name if isinstance(given, pd.Series) and isinstance(given.name, str) else default
    while name.casefold() in taken:
        name += "_"
    taken.add(name.casefold())
    return str(name)
