"""The margin of Robust FM."""

from fm_layers.common import Tensor
from fm_layers.head import Gathered, Reduced
from fm_layers.interactions.fm import FM
from fm_layers.primitives import PowerSums

MARGIN_PRIMITIVES = PowerSums(1, of="weights", magnitudes=True), PowerSums(2, magnitudes=True)


def robust_margin(rows: Gathered | Reduced, linear_radius: float, pair_radius: float) -> Tensor:
    """Bound how far interval noise in the inputs can move an FM's score, at a cost of O(mk).

    The noise adds mu_i to x_i in the linear term and sigma_i sigma_j to x_i x_j in the pair
    term, for active features, with |mu| <= eta and |sigma| <= rho:

        margin = eta sum_i |w_i| + rho^2 sum_{i<j} <|v_i|, |v_j|>;   L = softplus(-y s + margin)

    The first part is exact and the second an upper bound. The noise model is that of Punjabi
    and Bhatt 2018, "Robust Factorization Machines"; the bound is derived for an FM with no
    diagonal, and is not a reproduction of theirs.

    Args:
        rows: a `Gathered` batch, or a `Reduced` one that holds `MARGIN_PRIMITIVES`.
        linear_radius: eta, the bound on the noise in the linear term.
        pair_radius: rho, the bound on the noise in the pair term.

    Returns:
        The margin of each row, `(batch,)`.

    Example:
        robust_margin(Gathered(np.ones((32, 5, 1)), np.ones((32, 5, 8))), 0.01, 0.05)
    """
    weights, factors = map(rows.reduce, MARGIN_PRIMITIVES)
    return linear_radius * weights[:, 0] + pair_radius**2 * FM().finish(factors)
