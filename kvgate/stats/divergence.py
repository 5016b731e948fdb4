"""KL divergence between two distributions of which only the likeliest tokens are known."""

import math
from collections.abc import Mapping, Sequence

Top = Mapping[str, float]
"""Token to logprob."""

# Logprobs come in float32, so a remainder below this is rounding.
_LEAST_REST = 1e-6


def top_k_kl(reference: Top, arm: Top, ceiling: float) -> float:
    """Return the least KL(reference || arm) that the two lists allow.

    Tokens that the reference does not list count as one. A token that only the arm does not list
    gets as much of the arm's unlisted mass as helps it, up to `ceiling`, the logprob of the arm's
    k-th token. So the result is never above the true KL, and lists with no token in common give a
    large one.
    """
    shared = reference.keys() & arm.keys()
    total = sum(math.exp(reference[t]) * (reference[t] - arm[t]) for t in sorted(shared))
    unlisted = sorted((math.exp(reference[t]) for t in reference.keys() - shared), reverse=True)
    theirs = max(1 - math.fsum(math.exp(reference[t]) for t in shared), _LEAST_REST)
    ours = max(1 - math.fsum(math.exp(arm[t]) for t in shared), _LEAST_REST)
    cap = math.exp(max(ceiling, -80.0))
    for mass in unlisted:
        if mass * ours <= cap * theirs:
            break
        total += mass * math.log(mass / cap)
        theirs, ours = max(theirs - mass, _LEAST_REST), max(ours - cap, _LEAST_REST)
    return max(0.0, total + theirs * math.log(theirs / ours))


def kl_by_position(reference: Sequence[Top], arm: Sequence[Top], top: int) -> list[float]:
    # A forced token is listed too, and may lie far below the k-th.
    ceilings = [sorted(row.values(), reverse=True)[:top][-1] for row in arm]
    return [top_k_kl(*each) for each in zip(reference, arm, ceilings, strict=True)]
