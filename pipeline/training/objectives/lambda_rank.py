"""LambdaFM: a pairwise loss that emphasizes the pairs that matter most to NDCG."""

from typing import Any

from pipeline.config import Config
from pipeline.config.limits import MAX_GRADE
from pipeline.errors import UserError
from pipeline.training.objectives.pairwise import Pairwise
from pipeline.training.objectives.sampled_pairs import SampledPairs


class SampledLambda(SampledPairs):
    """LambdaFM for implicit data, which samples negatives that the model ranks high."""

    default_sampler = "dynamic"


class Lambda(Pairwise):
    """LambdaRank: each pair is weighted by the change in NDCG from swapping it."""

    on_implicit_data, pair_loss = SampledLambda, "LambdaLoss"

    @classmethod
    def start(cls, labels: dict[str, Any], config: Config) -> tuple[float, float]:
        if (highest := labels["label_max"]) > MAX_GRADE:
            raise UserError(f"objective lambda takes grades up to {MAX_GRADE}, not {highest:g}")
        return super().start(labels, config)
