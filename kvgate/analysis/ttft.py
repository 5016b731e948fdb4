from dataclasses import dataclass

from kvgate.analysis.context_cap import CapStudy, figures
from kvgate.analysis.readers.lines import place
from kvgate.analysis.readers.ttft import ArmTimes, Skips
from kvgate.core import Figure, InputError
from kvgate.stats.ranks import MOST_SAMPLES, fewest_samples, ratio_bounds
from kvgate.stats.verdict import Verdict, worst

ALPHA = 0.05


@dataclass(frozen=True)
class LengthVerdict:
    """One prompt length. The bounds are on the slowdown as a fraction, like the threshold."""

    prompt_tokens: int
    lower: float | None
    upper: float | None
    verdict: Verdict


@dataclass(frozen=True)
class TtftComparison:
    """Two arms' cold times to first token, held against each other length by length."""

    sides: dict[str, ArmTimes]
    study: CapStudy
    threshold: float
    cells: list[LengthVerdict]
    notes: list[str]

    @property
    def verdict(self) -> Verdict:
        return worst(cell.verdict for cell in self.cells)

    def figures(self, cell: LengthVerdict) -> list[Figure]:
        length = cell.prompt_tokens
        return figures(self.study, length, *(side.times(length) for side in self.sides.values()))


def compare_times(
    sides: dict[str, ArmTimes], skips: Skips, study: CapStudy, threshold: float
) -> TtftComparison:
    _check_apart(*sides.values())
    lengths = _lengths(sides, skips)
    fail_alpha = ALPHA / len(lengths)
    cells = [_judge(sides, length, threshold, fail_alpha) for length in lengths]
    notes = [note for side in sides.values() for note in side.notes]
    if any(skips.values()) and not any(side.warm_up for side in sides.values()):
        notes.append("--skip-reps left nothing out: it counts from rep 0.")
    if any(cell.lower is None and cell.verdict is not Verdict.PASS for cell in cells):
        notes.append(
            f"? marks too few samples for a bound. PASS takes {fewest_samples(ALPHA)} a side, "
            f"and FAIL {fewest_samples(fail_alpha)}."
        )
    return TtftComparison(sides, study, threshold, cells, notes)


def _check_apart(reference: ArmTimes, candidate: ArmTimes) -> None:
    paths = {digest: path for path, digest in reference.sha256.items()}
    for path, digest in candidate.sha256.items():
        if digest in paths:
            raise InputError(
                f"{place(path)}: the same file as the reference's {place(paths[digest])}. "
                "Give each side its own measurements."
            )


def _lengths(sides: dict[str, ArmTimes], skips: Skips) -> list[int]:
    every = [sample for side in sides.values() for sample in (*side.samples, *side.warm_up)]
    first = {sample.prompt_tokens: sample for sample in reversed(every)}
    for length in skips:
        if length is not None and length not in first:
            known = ", ".join(map(str, sorted(first)))
            raise InputError(f"--skip-reps: no sample has {length} tokens. The lengths: {known}.")
    # Rarest first: a row of the wrong length is the cause, and the gap that it leaves the effect.
    for length in sorted(first, key=lambda n: sum(len(side.at(n)) for side in sides.values())):
        for role, side in sides.items():
            samples = side.at(length)
            if len(samples) < 2:
                raise InputError(
                    f"{(samples[0] if samples else first[length]).place}: each side needs at "
                    f"least two samples of {length} tokens, warm-up aside, and the {role} has "
                    f"{len(samples)}. Check that length, or measure more."
                )
            if len(samples) > MOST_SAMPLES:
                raise InputError(
                    f"{samples[MOST_SAMPLES].place}: the exact bound takes at most {MOST_SAMPLES} "
                    "samples a side at one length. Keep the first ones."
                )
    return sorted(first)


def _judge(
    sides: dict[str, ArmTimes], length: int, threshold: float, fail_alpha: float
) -> LengthVerdict:
    reference, candidate = (side.times(length) for side in sides.values())
    lower, upper = (
        None if ratio is None else round(ratio - 1, 12)  # 1.05 - 1 is a little over 0.05
        for ratio in ratio_bounds(reference, candidate, ALPHA, fail_alpha)
    )
    if upper is not None and upper < threshold:
        return LengthVerdict(length, lower, upper, Verdict.PASS)
    proved = lower is not None and lower > threshold
    return LengthVerdict(length, lower, upper, Verdict.FAIL if proved else Verdict.INCONCLUSIVE)
