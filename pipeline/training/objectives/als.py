"""A loss over the whole catalogue, for implicit data."""

from pipeline.config import Config
from pipeline.config.section import require
from pipeline.tasks.retrieval import LONG_LIST, Retrieval
from pipeline.training.objectives.base import Objective


class WholeCatalogue(Objective):
    """L = sum over all users and items of w s^2, but (w + c) (1 - s)^2 where the user chose it.

    Hu, Koren and Volinsky 2008, "Collaborative Filtering for Implicit Feedback Datasets".
    """

    task, trainer = Retrieval, "als"
    own_metric = f"ndcg@{LONG_LIST}"  # a long list tells penalties apart with less noise

    @classmethod
    def check(cls, config: Config) -> None:
        train = config.train
        require(config.model.is_plain_fm, f"objective als is defined for {config.model.PLAIN_FM}")
        require(
            not config.data.weight, "objective als counts a pair once, and takes no data.weight"
        )
        descent = (
            train.learning_rate or train.l2 or train.table_l2 or train.average or train.init_from
        )
        require(
            train.optimizer == "adagrad" and not descent,
            "objective als has a solver of its own, with the settings in train.als",
        )

    @classmethod
    def suits(cls, config: Config) -> bool:
        """It has one context for each user, so it cannot learn from an hour or a place."""
        user, tables = (config.data.group or "").casefold(), config.data.tables
        sources = {
            (tables[kind.table].key if kind.table else kind.column or name).casefold()
            for name, kind in config.fields.items()
            if kind.side == "context" and not kind.parts
        }
        return sources == {user}
