"""The margin of Robust FM."""

from keras import ops

from fm_layers.common import Tensor
from fm_layers.head import Gathered
from fm_layers.interactions.fm import FM


def robust_margin(rows: Gathered, linear_radius: float, pair_radius: float) -> Tensor:
    """How far interval noise can move an FM's score, at most: `(batch,)`, at a cost of O(mk).

    The noise adds mu_i to x_i in the linear term and sigma_i sigma_j to x_i x_j in the pair
    term, for active features, with |mu| <= eta (`linear_radius`), |sigma| <= rho (`pair_radius`):

        margin = eta sum_i |w_i| + rho^2 sum_{i<j} <|v_i|, |v_j|>;   L = softplus(-y s + margin)

    The first part is exact and the second an upper bound. The noise model is that of Punjabi
    and Bhatt 2018, "Robust Factorization Machines"; the bound is derived for an FM with no
    diagonal, and is not a reproduction of theirs.

    Example:
        robust_margin(Gathered(np.ones((32, 5, 1)), np.ones((32, 5, 8))), 0.01, 0.05)
    """
    weights, factors = ops.abs(rows.weights), ops.abs(rows.factors)
    if rows.values is not None:
        active = ops.cast(ops.not_equal(rows.values, 0), factors.dtype)[..., None]
        weights, factors = weights * active, factors * active
    pairs = FM().pair_term(factors, range(factors.shape[1]))
    return linear_radius * ops.sum(weights, axis=(1, 2)) + pair_radius**2 * pairs
