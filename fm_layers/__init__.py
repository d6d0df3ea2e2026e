"""Keras 3 layers for the factorization-machine family.

All docstrings use one notation. A row (one example) has m `slots`. Each slot holds a feature's id
and its value x; padding has the value 0. Slot i belongs to the field f(i), one of F `fields`.
The id selects a vector v of length k = `dim` from the embedding table. The slot's embedding is
e = x v, and E_f is the sum of the embeddings in field f. <a, b> is a dot product, a * b is an
element-wise product, and s is the score. Costs are per row.
"""

from fm_layers.deepxfm import DeepXFM
from fm_layers.embedding import FeatureTable
from fm_layers.head import Head
from fm_layers.interactions.afm import AFM
from fm_layers.interactions.base import Interaction, QuadraticInteraction
from fm_layers.interactions.ffm import FFM
from fm_layers.interactions.fm import FM
from fm_layers.interactions.fmfm import FmFM
from fm_layers.interactions.fvfm import FvFM
from fm_layers.interactions.fwfm import FwFM
from fm_layers.interactions.hofm import HigherOrderFM
from fm_layers.interactions.nfm import NFM
from fm_layers.interactions.signed import SignedFM
from fm_layers.interactions.two_sided import TwoSidedFM
from fm_layers.keras2 import as_keras2
from fm_layers.linear import LinearTerm
from fm_layers.losses.ranking import LambdaLoss, PairwiseLoss
from fm_layers.losses.robust import robust_margin
from fm_layers.tower import Tower

__all__ = [
    "AFM",
    "FFM",
    "FM",
    "NFM",
    "DeepXFM",
    "FeatureTable",
    "FmFM",
    "FvFM",
    "FwFM",
    "Head",
    "HigherOrderFM",
    "Interaction",
    "LambdaLoss",
    "LinearTerm",
    "PairwiseLoss",
    "QuadraticInteraction",
    "SignedFM",
    "Tower",
    "TwoSidedFM",
    "as_keras2",
    "robust_margin",
]
