"""A loss over the whole catalogue, for implicit data."""

from pipeline.config import Config
from pipeline.config.section import require
from pipeline.tasks.retrieval import LONG_LIST, Retrieval
from pipeline.training.objectives.base import Objective


class WholeCatalogue(Objective):
    """The weighted squared error of implicit ALS, summed over all users and items.

    A score s costs (w + c) (1 - s)^2 if the user chose the item, and otherwise w s^2.

    Hu, Koren and Volinsky 2008, "Collaborative Filtering for Implicit Feedback Datasets".
    """

    task, trainer = Retrieval, "als"
    own_metric = f"ndcg@{LONG_LIST}"  # a long list compares L2 strengths with less noise

    @classmethod
    def check(cls, config: Config) -> None:
        train = config.train
        require(config.model.is_plain_fm, f"objective als is defined for {config.model.PLAIN_FM}")
        require(
            not config.data.weight, "objective als counts a pair once, and takes no data.weight"
        )
        sgd_settings = (
            train.learning_rate or train.l2 or train.table_l2 or train.average or train.init_from
        )
        require(
            train.optimizer == "adagrad" and not sgd_settings,
            "objective als has its own solver, which is set in train.als. Remove train.optimizer, "
            "learning_rate, l2, table_l2, average and init_from",
        )

    @classmethod
    def suits(cls, config: Config) -> bool:
        """ALS has one context per user, so all context fields must come from the user's id."""
        user, tables = (config.data.group or "").casefold(), config.data.tables
        sources = {
            (tables[kind.table].key if kind.table else kind.column or name).casefold()
            for name, kind in config.fields.items()
            if kind.side == "context" and not kind.parts
        }
        return sources == {user}
