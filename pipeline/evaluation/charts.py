"""The report's charts, each an SVG in a data URL."""

import base64
import io
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from sklearn.metrics import roc_curve

from pipeline.config import Config
from pipeline.tasks.metrics import Predictions

COLOURS = ["#2563eb", "#ea580c", "#059669", "#9333ea", "#db2777", "#ca8a04", "#0891b2", "#475569"]
GREY = "#9aa3ad"
STYLE = {
    "axes.prop_cycle": mpl.cycler(color=COLOURS),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "font.size": 9,
    "legend.frameon": False,
    "svg.fonttype": "none",
    "font.family": "sans-serif",
    "text.parse_math": False,
}
MAX_FIELDS = 24  # more labels would overlap
ROC_POINTS = 300  # enough for a smooth curve, and keeps the SVG small
CALIBRATION_BINS = 12  # few enough that each bin's mean label is stable


def chart(height: float) -> Callable[[Callable[..., None]], Callable[..., str]]:
    """Decorate a function that draws on axes, so that it returns the chart's data URL."""

    def decorate(draw: Callable[..., None]) -> Callable[..., str]:
        @wraps(draw)
        def render(*arguments: Any, **options: Any) -> str:
            with mpl.rc_context(STYLE):
                figure = Figure((4.8, height), layout="constrained")
                svg = io.BytesIO()
                draw(figure.subplots(), *arguments, **options)
                figure.savefig(svg, format="svg", metadata={"Date": None})
            return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()

        return render

    return decorate


@chart(3.1)
def curves(
    axes: Any, lines: Mapping[str, list[Any]], label: str, best: int | None = None, x: str = "epoch"
) -> None:
    for name, values in lines.items():
        points = np.array(values, float)
        axes.plot(range(1, len(points) + 1), points, marker="o", markersize=3, label=name)
    if best is not None:
        axes.axvline(best + 1, color=GREY, linestyle=":", label="kept")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(xlabel=x, ylabel=label)
    axes.legend()


@chart(3.1)
def roc(axes: Any, models: Mapping[str, Predictions]) -> None:
    for name, scored in models.items():
        false_positive_rate, true_positive_rate, _ = roc_curve(
            scored.labels > 0, scored.outputs, sample_weight=scored.weights
        )
        points = np.linspace(0, len(false_positive_rate) - 1, ROC_POINTS).astype(int)
        axes.plot(false_positive_rate[points], true_positive_rate[points], label=name)
    axes.plot([0, 1], [0, 1], color=GREY, linestyle=":")
    axes.set(xlabel="false positive rate", ylabel="true positive rate")
    axes.legend(loc="lower right")


@chart(3.1)
def calibration(axes: Any, models: Mapping[str, Predictions], config: Config) -> None:
    for name, scored in models.items():
        pairs = config.task.scores_and_labels(scored)
        outputs, weights = scored.outputs, scored.weights
        by_score = np.flatnonzero(weights)[np.argsort(outputs[weights > 0])]
        bins = np.array_split(by_score, CALIBRATION_BINS)
        means = np.array(
            [np.average(pairs[:, rows], 1, weights[rows]) for rows in bins if len(rows)]
        )
        axes.plot(*means.T, marker="o", markersize=3, label=name)
    axes.axline((means[0, 0], means[0, 0]), slope=1, color=GREY, linestyle=":")
    axes.set(xlabel="mean score", ylabel="mean label")
    axes.legend()


@chart(4.2)
def importance(axes: Any, importances: pd.Series) -> None:
    top = importances.iloc[:MAX_FIELDS][::-1]
    axes.barh(range(len(top)), top.to_numpy(), tick_label=top.index.str[:24])
    axes.set(xlabel="mean change in the logit")


@chart(4.2)
def heat_map(axes: Any, strength: pd.DataFrame) -> None:
    names = strength.sum().nlargest(MAX_FIELDS).index
    image = axes.imshow(strength.loc[names, names], cmap="Blues", vmin=0, interpolation="none")
    axes.set_xticks(range(len(names)), names.str[:16], rotation=90)
    axes.set_yticks(range(len(names)), names.str[:16])
    axes.spines[:].set_visible(False)
    axes.figure.colorbar(image, shrink=0.7).outline.set_visible(False)
