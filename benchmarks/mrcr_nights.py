"""Simulate MRCR nights through the gate's own judge: three arms, five bins, both checks.

python benchmarks/mrcr_nights.py
"""

import numpy as np

from kvgate.core.observations import Observation, Row
from kvgate.stats.power import tightest_margin
from kvgate.workloads.judges.base import Terms
from kvgate.workloads.judges.scores import ScoreJudge

BINS, ROWS, ARMS = ["16K", "32K", "64K", "128K", "240K"], 500, 3
SEEN = {(v, b): Observation(id="", prompt="", value=v, slice=b) for v in (0, 1) for b in BINS}


def cell_is_green(rng, bin_loss=0.0):
    """10% of rows swing, half each way. `bin_loss` more of the last bin's are lost."""
    judge = ScoreJudge(Terms("reference", ROWS, 0.05, 0.05 / ARMS, False), 0.10, 0.3, BINS)
    for number, lucks in enumerate(rng.random((ROWS, 2))):
        part = BINS[number % len(BINS)]
        wrong = 0.25 + bin_loss * (part == BINS[-1])
        score = int(rng.random() >= wrong)
        # The other sides differ on 5% of the rows each way, and hold what the arm has lost.
        swing = (1 - wrong, 0.05) if score else (wrong, wrong - 0.20)
        others = [score ^ int(luck < swing[1] / swing[0]) for luck in lucks]
        arm, reference, baseline = (SEEN[value, part] for value in (score, *others))
        judge.add(Row(arm=arm, reference=reference, baseline=baseline))
    return all(c.verdict == "pass" or (c.slice and c.verdict != "fail") for c in judge.conclude())


def green_nights(nights, bin_loss=0.0):
    """Only one of the arms has the loss."""
    rng = np.random.default_rng(4)
    losses = [bin_loss] + [0.0] * (ARMS - 1)
    return np.mean([all(cell_is_green(rng, loss) for loss in losses) for _ in range(nights)])


if __name__ == "__main__":
    print(f"harmless nights that are green: {green_nights(300):.1%}")
    print(f"nights with a 50-point loss in one bin that are red: {1 - green_nights(300, 0.5):.1%}")
    for rows in (500, 1500):
        margin = tightest_margin([-1] + [0] * 18 + [1], rows, 0.05)
        print(f"tightest margin on {rows} rows: {100 * margin:.1f} points")
