import math
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvgate.stats.ranks import MOST_SAMPLES, fewest_samples, ratio_bounds

TIMES = st.lists(st.floats(0.01, 100), min_size=1, max_size=6)
LEVELS = st.sampled_from([0.01, 0.025, 0.05, 0.2])


@given(TIMES, TIMES, LEVELS, LEVELS)
def test_bounds_match_an_enumeration_of_every_ordering(reference, candidate, alpha, fail_alpha):
    n = len(candidate)
    wins = [sum(c) - sum(range(n)) for c in combinations(range(len(reference) + n), n)]
    ratios = sorted(after / before for after in candidate for before in reference)

    def bound(ordered, level):
        safe = [r for k, r in enumerate(ordered) if sum(u <= k for u in wins) / len(wins) <= level]
        return safe[-1] if safe else None

    expected = bound(ratios, fail_alpha), bound(ratios[::-1], alpha)
    assert ratio_bounds(reference, candidate, alpha, fail_alpha) == expected


def test_large_samples_agree_with_the_normal_approximation():
    reference, candidate = np.random.default_rng(0).lognormal(size=(2, 100))
    lower, _ = ratio_bounds(list(reference), list(candidate), 0.05, 0.05)
    rank = (np.divide.outer(candidate, reference) <= lower).sum()
    assert rank == pytest.approx(5000 - 1.645 * math.sqrt(100 * 100 * 201 / 12), abs=2)


def test_too_few_samples_give_no_bound():
    assert [fewest_samples(level) for level in (0.05, 0.025, 0.01)] == [3, 4, 5]
    assert ratio_bounds([1, 1, 1], [2, 2, 2], 0.05, 0.025) == (None, 2)
    assert ratio_bounds([], [1], 0.05, 0.05) == (None, None)


@pytest.mark.parametrize("times", [[0], [math.nan], [math.inf], [1] * (MOST_SAMPLES + 1)])
def test_unusable_times_are_refused(times):
    with pytest.raises(ValueError, match=r"must|at most"):
        ratio_bounds([1], times, 0.05, 0.05)
