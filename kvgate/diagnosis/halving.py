"""Find a layer by restarts, where the tap does not fit: halve those that the format is kept in."""

import math
from collections.abc import Sequence

from kvgate.diagnosis.case import Case, listed
from kvgate.diagnosis.passages import Passage
from kvgate.diagnosis.skipping import can_skip, skipped, skipping

_DOCUMENTS = 3
_MOST_LAYERS = 3
# In one layer alone, a fault is not diluted by what the others lose.
_ALONE = 1.5
_NOISE = 1e-4  # in budgets


def search(case: Case, arm_kl: float, good_kl: float | None) -> None:
    untold = "Which layer is at fault could not be told."
    if not can_skip(case.arm):
        why = (
            "Requests alone do not show layers."
            if case.arm.url
            else "Its layers cannot be switched."
        )
        case.find(untold, why)
    elif good_kl is None or not (case.good and can_skip(case.good)):
        case.find(
            untold,
            "Healthy layers differ widely, and this format's own error cannot be seen from "
            "outside. Name a good build of it with --kv-ref.",
        )
    elif not _exceeds(case, arm_kl, good_kl, case.settings.max_ratio):
        case.find("No layer stands out.", f"It drifts no more than {case.good.key} does.")
    else:
        case.diagnosis.found = True
        _halve(case)


def _halve(case: Case) -> None:
    count = case.selection.model.layer_count
    every = [layer for layer in range(count) if str(layer) not in skipped(case.arm)]
    passages, unused = case.surveyed[:_DOCUMENTS], case.fresh(_DOCUMENTS)
    starts = 2 * (math.ceil(math.log2(len(every))) + 2)
    positions = starts * sum(len(each.text) for each in passages)
    case.step(
        f"halving {len(every)} layers, for each one at fault", starts=starts, positions=positions
    )
    case.bench.learn(unused)

    def kls(lossy: Sequence[int], on: Sequence[Passage]) -> tuple[float, float]:
        assert case.good is not None
        exact = {*every} - {*lossy}
        ours, theirs = (case.bench.kl(skipping(arm, exact), on) for arm in (case.arm, case.good))
        return ours, theirs

    def holds_a_fault(lossy: Sequence[int]) -> bool:
        return bool(lossy) and _exceeds(case, *kls(lossy, passages), case.settings.max_ratio)

    blamed: dict[int, tuple[float, float]] = {}
    rest = every
    is_left = True
    while is_left and len(blamed) < _MOST_LAYERS:
        suspects = rest
        while half := len(suspects) // 2:
            suspects = suspects[:half] if holds_a_fault(suspects[:half]) else suspects[half:]
            case.progress(f"{len(suspects)} suspects are left: {suspects[0]} to {suspects[-1]}")
        if not _exceeds(case, *(alone := kls(suspects, unused)), _ALONE):
            break
        blamed[suspects[0]] = alone
        case.diagnosis.layers = sorted(blamed, key=lambda n: blamed[n][1] - blamed[n][0])
        case.save()
        rest = [layer for layer in rest if layer not in blamed]
        is_left = holds_a_fault(rest)

    layers = case.diagnosis.layers
    if not layers:
        evidence = f"Halving led to layer {suspects[0]}, which is no worse on other documents."
        case.find("Which layer is at fault could not be told.", evidence)
    elif (is_left and len(layers) == _MOST_LAYERS) or len(layers) > len(every) / 2:
        evidence = f"{listed(layers).capitalize()} were tried alone, and each is worse."
        case.find("No layer stands out: many are damaged.", evidence, layers=[])
    else:
        ours, theirs = blamed[layers[0]]
        others = (
            "The others are worse too, though no one was found."
            if is_left
            else "The others are no worse."
        )
        case.find(
            f"The fault is in {listed(layers)}.",
            f"With the format in layer {layers[0]} alone, the KL is {ours:.2g} against the good "
            f"build's {theirs:.2g}, on documents that the search did not use. {others}",
        )


def _exceeds(case: Case, ours: float, theirs: float, ratio: float) -> bool:
    return ours > ratio * theirs + _NOISE * case.settings.max_kl
