"""Updates that touch only the rows in the batch.

Keras optimizers visit a whole table on every step. These work in place on NumPy arrays, and
take the batch's distinct rows with each row's gradient summed over the batch.
"""

from fm_layers.optimizers.adagrad import AdaGrad
from fm_layers.optimizers.adam import Adam
from fm_layers.optimizers.base import RowOptimizer
from fm_layers.optimizers.ftrl import FTRL

__all__ = ["FTRL", "AdaGrad", "Adam", "RowOptimizer"]
