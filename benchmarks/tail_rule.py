"""Simulate the TTFT gate on times of which some are 3 to 10 times too long.

python benchmarks/tail_rule.py
"""

import numpy as np

from kvgate import Model, Observation, Row, Terms, Ttft
from kvgate.core.text import table
from kvgate.workloads.timing.ttft import TtftSettings

PROFILES = {"gpu": (0.10, 120), "cpu": (0.25, 60)}


def row(ours, theirs):
    arm, other = (
        Observation(id="s", prompt="", value=t, metrics={"TTFT": t}) for t in (ours, theirs)
    )
    return Row(arm=arm, reference=other)


def judged(ours, theirs, tail=0.1):
    settings = TtftSettings(lengths=[64], threshold=0.15, tail=tail, items=len(ours))
    judge = Ttft(settings, Model("none"), 64).judge(Terms("auto", 0, 0.05, 0.05, True))
    for pair in zip(ours, theirs, strict=True):
        judge.add(row(*pair))
        if judge.settled:
            break
    return {check.name: check for check in judge.conclude()}


def times(rng, items, spikes):
    factors = np.where(rng.random(items) < spikes, rng.uniform(3, 10, items), 1)
    return factors * np.exp(rng.normal(0, 0.05, items))


def pass_rate(runs, profile, ours, theirs):
    tail, items = PROFILES[profile]
    rng = np.random.default_rng(0)
    found = [judged(times(rng, items, ours), times(rng, items, theirs), tail) for _ in range(runs)]
    return np.mean([not any(check.is_red for check in checks.values()) for checks in found])


if __name__ == "__main__":
    cases = [("gpu", 0.1, 0), ("gpu", 0.2, 0), ("gpu", 0.05, 0), ("gpu", 0.01, 0.01)]
    cases += [("cpu", 0.25, 0), ("cpu", 0.05, 0.05)]
    rows = [[*map(str, case), f"{pass_rate(2000, *case):.1%}"] for case in cases]
    print(table(["profile", "slow on the arm", "slow on the reference", "passes"], rows))
