"""Pair two files of scores by id, and decide once on all the pairs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from kvgate.analysis.bins import Pair, bin_pairs
from kvgate.analysis.readers.lines import place
from kvgate.analysis.readers.score_results import RESULTS
from kvgate.analysis.readers.scores import Score, ScoreFile, differ, listing, natural, quoted
from kvgate.core import InputError
from kvgate.stats.bootstrap import bootstrap_interval
from kvgate.stats.paired import PairedTest
from kvgate.stats.verdict import Comparison, Verdict, worst

POOLED = "all"
ALPHA = 0.05
_FEW_UNPAIRED = 3
_UNPAIRED_SHARE_OF_MARGIN = 0.2


@dataclass(frozen=True)
class Tally:
    """One side's valid rows in a cell, paired or not, and its errored ones."""

    mean: float | None
    n: int
    errors: int


@dataclass(frozen=True)
class BinComparison:
    name: str
    reference: Tally
    candidate: Tally
    paired: Comparison
    bootstrap: tuple[float, float] | None


@dataclass(frozen=True)
class ComparedFile:
    file: ScoreFile
    errored: list[str]
    unpaired: list[str]
    """The ids with a score here and no row in the other file."""


@dataclass
class FileComparison:
    margin: float
    reference: ComparedFile
    candidate: ComparedFile
    bins: list[BinComparison]
    pooled: BinComparison
    faults: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    allow_unpaired: bool = False

    @property
    def sides(self) -> dict[str, ComparedFile]:
        return {"reference": self.reference, "candidate": self.candidate}

    @property
    def alarms(self) -> list[BinComparison]:
        return [cell for cell in self.bins if cell.paired.verdict is Verdict.FAIL]

    @property
    def suspects(self) -> list[BinComparison]:
        """The bins that lost more than the margin, on too few pairs for an alarm."""
        lost = [cell for cell in self.bins if cell.paired.difference < -self.margin]
        return [cell for cell in lost if cell.paired.verdict is Verdict.INCONCLUSIVE]

    @property
    def verdict(self) -> Verdict:
        if self.verdict_of(self.pooled) is Verdict.ERROR:
            return Verdict.ERROR
        unproved = [Verdict.INCONCLUSIVE] * bool(self.unproved or self.has_many_unpaired)
        return Verdict.FAIL if self.alarms else worst([self.pooled.paired.verdict, *unproved])

    @property
    def unpaired(self) -> int:
        return len(self.reference.unpaired) + len(self.candidate.unpaired)

    @property
    def has_many_unpaired(self) -> bool:
        """Two gate runs may stop early on different items, but each has read a random sample."""
        stopped_early = all(side.file.format == RESULTS for side in self.sides.values())
        harmless = _UNPAIRED_SHARE_OF_MARGIN * self.margin * self.pooled.paired.items
        is_allowed = self.allow_unpaired or stopped_early
        return not is_allowed and self.unpaired > max(_FEW_UNPAIRED, harmless)

    @property
    def unproved(self) -> list[BinComparison]:
        """The bins that the pool cannot speak for: one with no pairs, or a gate's own cell."""
        apart = self.reference.file.bins_are_cells or self.candidate.file.bins_are_cells
        return [
            cell
            for cell in self.bins
            if not cell.paired.items or (apart and cell.paired.verdict is Verdict.INCONCLUSIVE)
        ]

    def verdict_of(self, cell: BinComparison) -> Verdict:
        invalid = self.faults or cell.reference.errors or cell.candidate.errors
        return Verdict.ERROR if invalid else cell.paired.verdict


def compare_files(
    reference: ScoreFile,
    candidate: ScoreFile,
    margin: float,
    *,
    allow_unpaired: bool = False,
    bin_by: Sequence[str] = (),
) -> FileComparison:
    faults = list(dict.fromkeys(reference.faults + candidate.faults))
    reference.adopt_scope(candidate)
    candidate.adopt_scope(reference)
    if not faults:
        _check_comparable(reference, candidate)
    pairs = _pair(reference, candidate)
    notes = _notes(reference, candidate, pairs)
    bins = bin_pairs(pairs, bin_by, _both(reference, candidate), notes)
    # A bin that holds every row repeats the pooled test, so it adds no chance of a false alarm.
    is_split = any(len(group) < len(pairs) for group in bins.values())
    fail_alpha = ALPHA / (1 + len(bins)) if is_split else ALPHA
    found = FileComparison(
        margin,
        _side(reference, candidate),
        _side(candidate, reference),
        bins=[
            _cell(f"{name} (bin)" if name == POOLED else name, group, margin, fail_alpha)
            for name, group in bins.items()
        ],
        pooled=_cell(POOLED, pairs, margin, fail_alpha),
        faults=faults,
        notes=notes,
        allow_unpaired=allow_unpaired,
    )
    scored = [a.value for a, b in pairs if a and b and a.value is not None and b.value is not None]
    if scored and (mean := math.fsum(scored) / len(scored)) <= margin:
        found.faults.append(
            f"The reference scores {100 * mean:.1f} points, no more than the margin, so even zero "
            "on every pair would pass. Check the grader, the metric and the model."
        )
    if found.unproved:
        found.notes.append(
            f"The pool does not prove: {listing([c.name for c in found.unproved], 5)}. Each bin "
            "needs pairs, and each cell of a results.json must pass by itself."
        )
    return found


def _both(reference: ScoreFile, candidate: ScoreFile) -> str:
    return f"{place(reference.path)} and {place(candidate.path)}"


def _check_comparable(reference: ScoreFile, candidate: ScoreFile) -> None:
    by_task = reference.chosen_by_task, candidate.chosen_by_task
    tasks = [task for task in by_task[0] if task in by_task[1]]
    choices = {f" for {quoted(task)}": [side[task] for side in by_task] for task in tasks}
    if not all(by_task):
        choices[""] = [reference.chosen, candidate.chosen]
    for task, sides in choices.items():
        for kind in ("metric", "filter", "gate"):
            one, other = (chosen.get(kind) for chosen in sides)
            if differ(one, other) and "score" not in (one, other):
                raise InputError(
                    f"{_both(reference, candidate)} differ in their {kind}{task}: {quoted(one)} "
                    f"against {quoted(other)}. Give two runs of the same task."
                )
    if reference.rows.keys().isdisjoint(candidate.rows):
        raise InputError(
            f"{_both(reference, candidate)} have no id in common: the first has "
            f"{listing(reference.rows, 3)}; the second has {listing(candidate.rows, 3)}. "
            "Give two runs of the same items."
        )


def _pair(reference: ScoreFile, candidate: ScoreFile) -> list[Pair]:
    pairs: list[Pair] = []
    for item, before in reference.rows.items():
        after = candidate.rows.get(item)
        if after and (cause := _mismatch(before, after)):
            raise InputError(
                f"{place(before.path or reference.path, before.line)} and "
                f"{place(after.path or candidate.path, after.line)}: "
                f"id {quoted(item)} {cause}"
            )
        pairs.append((before, after))
    for item, after in candidate.rows.items():
        if item not in reference.rows:
            pairs.append((None, after))
    return pairs


def _mismatch(before: Score, after: Score) -> str | None:
    if differ(before.digest, after.digest):
        return (
            "is another item in each (its doc_hash or prompt digest differs). "
            "Run both sides on the same data, seed and tokenizer."
        )
    if differ(before.bin, after.bin):
        return (
            f"is in bin {quoted(before.bin)} in one and {quoted(after.bin)} in the other. "
            "Bin both runs with the same tokenizer and edges."
        )
    return None


def _side(own: ScoreFile, other: ScoreFile) -> ComparedFile:
    errored = {item for item, row in own.rows.items() if row.value is None}
    unpaired = own.rows.keys() - other.rows.keys() - errored
    return ComparedFile(own, sorted(errored, key=natural), sorted(unpaired, key=natural))


def _cell(name: str, pairs: list[Pair], margin: float, fail_alpha: float) -> BinComparison:
    differences = np.array(
        [
            b.value - a.value
            for a, b in pairs
            if a and b and a.value is not None and b.value is not None
        ],
        dtype=np.float64,
    )
    test = PairedTest(margin, ALPHA, fail_alpha, sequential=False)
    test.extend(differences)
    return BinComparison(
        name,
        _tally([a for a, _ in pairs if a]),
        _tally([b for _, b in pairs if b]),
        test.result(),
        bootstrap_interval(differences) if differences.size else None,
    )


def _tally(rows: list[Score]) -> Tally:
    values = [row.value for row in rows if row.value is not None]
    mean = math.fsum(values) / len(values) if values else None
    return Tally(mean, len(values), len(rows) - len(values))


def _notes(reference: ScoreFile, candidate: ScoreFile, pairs: list[Pair]) -> list[str]:
    notes = reference.notes + candidate.notes
    for role, file in (("reference", reference), ("candidate", candidate)):
        if file.skipped:
            notes.append(f"Tasks of the {role} that were skipped: {listing(file.skipped)}.")
        if file.repeats:
            notes.append(f"Rows of the {role} that repeat an id, counted once: {file.repeats:,}.")
        if several := sum(len(tries) > 1 for tries in file.tries.values()):
            notes.append(f"Ids of the {role} whose several tries are averaged: {several:,}.")
        if cut_off := sum(row.cut_off for row in file.rows.values()):
            notes.append(f"Replies of the {role} that ended at the token limit: {cut_off:,}.")
    if changed := sum(differ(a.prompt, b.prompt) for a, b in pairs if a and b):
        notes.append(
            f"Pairs whose prompt_hash differs: {changed:,}. The difference includes the effect of "
            "the changed prompts: check the chat template and the few-shot examples."
        )
    if reference.chosen == candidate.chosen and reference.path.samefile(candidate.path):
        notes.append("Both sides are the same rows of one file, so this says nothing of a change.")
    return list(dict.fromkeys(notes))
