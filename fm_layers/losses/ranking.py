"""Pairwise losses for learning to rank."""

import keras
from keras import ops

from fm_layers.common import Tensor, serializable


@serializable
class PairwiseLoss(keras.losses.Loss):
    """RankNet: the logistic loss of every pair in a list whose labels differ.

        L = sum_{y_a > y_b} softplus(s_b - s_a)

    Labels and scores are `(lists, size)`; a negative label marks padding. Cost O(size^2).
    Burges et al. 2005, "Learning to Rank using Gradient Descent".

    Example:
        PairwiseLoss()(np.array([[2, 0, -1]]), np.array([[0.3, 0.8, 0.0]]))
    """

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        if len(y_pred.shape) != 2 or y_pred.shape[1] == 1:
            raise ValueError(f"expected scores shaped (lists, size), but got {y_pred.shape}")
        valid = y_true >= 0
        same_list = ops.logical_and(valid[:, :, None], valid[:, None, :])
        return ops.sum(self.row_losses(y_true, y_pred, same_list), axis=-1)

    def row_losses(self, labels: Tensor, scores: Tensor, same_list: Tensor) -> Tensor:
        """Sum, for each row, the losses of the pairs in which it has the higher label.

        `same_list[..., a, b]` says whether two rows share a list, so that several lists can be
        packed into one with no padding between them.
        """
        should_win = ops.logical_and(same_list, _differences(labels) > 0)
        weights = ops.stop_gradient(self.pair_weights(labels, scores, same_list))
        losses = weights * ops.softplus(-_differences(scores))
        return ops.sum(ops.where(should_win, losses, 0.0), axis=-1)

    def pair_weights(self, labels: Tensor, scores: Tensor, same_list: Tensor) -> Tensor:
        """Return each pair's weight, broadcastable to `(..., size, size)`."""
        return ops.ones((), scores.dtype)


@serializable
class LambdaLoss(PairwiseLoss):
    """LambdaRank: each pair is weighted by the change in NDCG if its two rows were swapped.

        L = sum_{y_a > y_b} |G_a - G_b| |D_a - D_b| / IDCG * softplus(s_b - s_a)

    with G = 2^y - 1 and D = 1 / log2(1 + position). Positions follow the current scores, ties in
    input order, with no cut-off. Shapes and cost are those of `PairwiseLoss`.
    Burges et al. 2006, "Learning to Rank with Nonsmooth Cost Functions".

    Example:
        LambdaLoss()(np.array([[2, 0, 1]]), np.array([[0.3, 0.8, 0.1]]))
    """

    def pair_weights(self, labels: Tensor, scores: Tensor, same_list: Tensor) -> Tensor:
        gains = ops.power(2.0, ops.maximum(labels, 0)) - 1
        ideal_gains = gains * _discounts(labels, same_list)
        list_gains = ops.where(same_list, ideal_gains[..., None, :], 0.0)
        ideal_dcg = ops.sum(list_gains, axis=-1, keepdims=True)
        change = ops.abs(_differences(gains) * _differences(_discounts(scores, same_list)))
        return ops.divide_no_nan(change, ideal_dcg)


def _differences(values: Tensor) -> Tensor:
    return values[..., :, None] - values[..., None, :]


def _discounts(values: Tensor, same_list: Tensor) -> Tensor:
    """Return each row's NDCG discount when its list is sorted by descending `values`."""
    gaps = _differences(values)
    earlier = _differences(ops.arange(ops.shape(values)[-1])) > 0
    outranked = ops.logical_or(gaps < 0, ops.logical_and(gaps == 0, earlier))
    rank = ops.sum(ops.cast(ops.logical_and(outranked, same_list), values.dtype), axis=-1)
    return 1 / ops.log2(2 + rank)
