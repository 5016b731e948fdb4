"""The percentile bootstrap of a mean. It is reported beside the bound, and never decides."""

import numpy as np
from numpy.typing import NDArray

from kvgate.stats.betting import Floats

DRAWS = 10_000
_BLOCK = 500
_MOST_RESAMPLED = 500
_GROUPS = 16


def bootstrap_interval(values: Floats) -> tuple[float, float]:
    """Return the seeded 95% interval of the mean of one value or more, whatever their order."""
    values, random = np.sort(values), np.random.default_rng(0)
    distinct, groups = np.unique(values, return_inverse=True)
    if len(distinct) <= _GROUPS:
        means = _grouped_means(values, groups, random)
    elif len(values) <= _MOST_RESAMPLED:
        shape = (_BLOCK, len(values))
        picks = (random.integers(len(values), size=shape) for _ in range(DRAWS // _BLOCK))
        means = np.concatenate([values[pick].mean(axis=1) for pick in picks])
    else:
        steps = np.floor((values - values[0]) / (values[-1] - values[0]) * (_GROUPS - 1))
        means = _grouped_means(values, np.unique(steps, return_inverse=True)[1], random)
    low, high = np.quantile(means, [0.025, 0.975])
    return float(low), float(high)


def _grouped_means(values: Floats, groups: NDArray[np.intp], random: np.random.Generator) -> Floats:
    """Draw how many values each group gives, so that a draw's cost does not grow with them.

    The spread inside the groups is added as normal noise, which keeps the mean and the variance
    of the true bootstrap. Where each group holds one distinct value, it is the true bootstrap.
    """
    sizes = np.bincount(groups)
    centres = np.bincount(groups, values) / sizes
    variances = np.bincount(groups, (values - centres[groups]) ** 2) / sizes
    counts = random.multinomial(len(values), sizes / len(values), size=DRAWS)
    means: Floats = random.normal(counts @ centres, np.sqrt(counts @ variances)) / len(values)
    return means
