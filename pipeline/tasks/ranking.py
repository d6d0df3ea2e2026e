"""Learning to rank."""

import numpy as np

from pipeline.errors import UserError
from pipeline.features.records import Records
from pipeline.tasks.base import Task


class Ranking(Task):
    """A label is a relevance grade, and scores only order the rows of a group."""

    predicts_label = False

    def check_records(self, records: Records) -> None:
        for rows in records.stream("train"):  # a group's rows are stored together
            if ((np.diff(rows["group"]) == 0) & (np.diff(rows["label"]) != 0)).any():
                return
        raise UserError(
            f"there is no pair to rank: no {self.config.data.group!r} has two training rows with "
            "different labels. data.group must name a column that a list's rows share"
        )
