"""Drop layers from a remedy for as long as the drift gate passes what is left."""

from collections.abc import Sequence
from functools import cache

from kvgate.core import InputError
from kvgate.diagnosis import remedy
from kvgate.diagnosis.case import Case, listed
from kvgate.diagnosis.gate import Gate
from kvgate.diagnosis.skipping import skipping
from kvgate.run.planning import check_budget
from kvgate.workloads.drift.workload import Drift


def check(case: Case) -> None:
    """Raise if the trials would not be the gate that the user runs."""
    if case.selection.flags.items:
        raise InputError("--trim reads as many documents as drift.items says. Remove --kv-items.")
    if case.good:
        raise InputError(
            f"--trim needs a full-precision reference, and {case.good.name} is none. "
            "Name one with --kv-ref."
        )
    for spec in case.selection.cells(Drift):
        spec.workload.prepare(case.progress)
        check_budget(case.selection, spec)


def search(case: Case, ranked: list[int]) -> None:
    """`ranked` is the remedy, with the layer that it needs most first."""
    gate = Gate(case, case.settings.seed)
    trials = len(ranked) + len(ranked).bit_length()
    what = "trimming that set with the drift gate, while Ctrl-C keeps it whole"
    case.step(what, positions=trials * gate.fewest_positions, starts=0 if case.tapped else trials)
    passed: list[list[int]] = []

    @cache
    def fits(*kept: int) -> bool:
        if passes := gate.passes(*remedy.keeping(case, kept), f"{listed(kept)} exact"):
            passed.append(list(kept))
        return passes

    fewest = remedy.smallest(ranked, lambda kept: fits(*sorted(kept)), lambda _: None)
    # The tap goes round the engine's kernel, so what it passed has yet to pass with the flag.
    proofs = [Gate(case, gate.seed + 1), *[gate] * bool(case.tapped)]
    for kept in [*sorted(passed, key=len), sorted(ranked)]:
        if fits(*kept) and _holds(case, proofs, kept):
            _announce(case, gate, kept, fewest)
            return
    remedy.offer(case, sorted(ranked))
    case.find(
        "The drift gate did not pass that set on two seeds, so it is not confirmed.",
        f"Nor did it pass any smaller one that was tried on both {gate.seed} and {gate.seed + 1}. "
        "Raise drift.items, or keep more layers.",
    )


def _holds(case: Case, gates: Sequence[Gate], kept: list[int]) -> bool:
    positions = (1 + len(gates)) * gates[0].fewest_positions
    case.step(f"starting a server that keeps {listed(kept)}", starts=1, positions=positions)
    return all(gate.passes(skipping(case.arm, kept), None, "with the flag") for gate in gates)


def _announce(case: Case, gate: Gate, kept: list[int], fewest: list[int]) -> None:
    sentence = f"The drift gate passes with {listed(kept)} kept."
    evidence = (
        f"That is {', '.join(gate.names)} against {case.bench.yardstick.key}, on seeds {gate.seed} "
        f"and {gate.seed + 1}" + ", which draw on the same files" * bool(case.settings.documents)
    )
    if not kept:
        case.find(sentence, f"{evidence}.", remedy=None)
    elif kept == fewest:
        last = (
            f"Without any one of them it does not pass on seed {gate.seed}. So small a set has "
            "little room, and may be INCONCLUSIVE on another seed or other documents."
        )
        remedy.settle(case, kept, sentence, f"{evidence}. {last}")
    else:
        last = f"With {listed(fewest)} it passed a first trial, but not both of those."
        remedy.settle(case, kept, sentence, f"{evidence}. {last}")
