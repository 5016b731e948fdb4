"""The steps of a diagnosis, the cheapest and most telling first."""

from statistics import fmean

from kvgate.core.diagnosis import TensorName
from kvgate.diagnosis import conditions, halving, pictures, remedy, requests, stored, trim
from kvgate.diagnosis.bench import RUINED
from kvgate.diagnosis.case import Case
from kvgate.diagnosis.skipping import can_skip
from kvgate.servers.attestation import storage
from kvgate.servers.tap import Order

_DOCUMENTS = 3
_BEYOND_GOOD = 1.5
_CLEARLY = 3


def diagnose(case: Case, *, with_remedy: bool, with_trim: bool = False) -> None:
    """Fill in `case.diagnosis`, which is saved after each finding."""
    if with_trim:
        trim.check(case)
    case.save()
    kl, good_kl = _survey(case)
    if stored.search(case):
        return
    if not case.tapped:
        halving.search(case, kl, good_kl)
    if kl > case.limit:
        is_exact = storage(case.bench.yardstick.kv) == "auto"
        is_in_cache = is_exact and (not case.tapped or _switch_tensors(case))
        requests.search(case)
        is_just_lossy = is_in_cache and not (case.good or case.diagnosis.needs) and kl < RUINED
    else:
        if case.diagnosis.layers or conditions.search(case) or requests.search_far(case):
            return
        is_just_lossy = kl > case.settings.max_kl  # a good build loses as much
    if is_just_lossy and with_remedy and can_skip(case.arm):
        kept = remedy.search(case)
        if kept and with_trim:
            trim.search(case, kept)


def _survey(case: Case) -> tuple[float, float | None]:
    """Return the mean KL of the arm, and of any good build."""
    bench, budget = case.bench, case.settings.max_kl
    count = case.settings.items if case.selection.flags.items else _DOCUMENTS
    sides = [bench.yardstick, *filter(None, [case.good]), case.arm]
    case.step(
        f"{len(sides)} servers will read {count} documents of {case.near[0]:,} + {case.near[1]:,} "
        "tokens. Each later step says first how long it will take"
    )
    bench.lease(sides[1], sides[0])
    passages = case.fresh(count)
    bench.learn(passages[:1])
    case.step("measuring drift", positions=(len(sides) * count - 1) * len(passages[0].text))
    bench.learn(passages)
    good_kl = bench.kl(case.good, passages) if case.good else None
    read = [(bench.series(case.arm, passage), passage) for passage in passages]
    read.sort(key=lambda each: -fmean(each[0]))
    case.series, case.surveyed = [each[0] for each in read], [each[1] for each in read]
    kl = fmean(map(fmean, case.series))
    length = len(passages[0].prompt)
    case.diagnosis.pictures.append(pictures.of_drift(case.arm.name, length, case.series))

    evidence = (
        f"The mean KL from {bench.yardstick.key} is {kl:.2g} on {count} documents of {length:,} + "
        f"{len(case.series[0]):,} tokens, and the budget is {budget:g}."
    )
    if case.good and good_kl is not None:
        case.limit = max(budget, _BEYOND_GOOD * good_kl)
        evidence += f" That of {case.good.key} is {good_kl:.2g}."
    if RUINED in case.series[0]:
        evidence += f" Logprobs that are not finite count as {RUINED:g}."
    sentence = f"Drift is {'beyond' if kl > budget else 'within'} its budget."
    case.find(sentence, evidence, found=kl > budget)
    return kl, good_kl


def _switch_tensors(case: Case) -> bool:
    """Say whether the loss is in the cache at all."""
    layers, passages = tuple(case.tapped), case.surveyed[:2]
    case.step("switching keys and values", positions=3 * sum(len(p.text) for p in passages))
    neither = case.bench.kl(case.arm, passages, Order("switch"))
    if neither > case.limit:
        evidence = f"With exact keys and values in every layer, the KL is still {neither:.2g}."
        case.find("The cause is not in what the cache stores.", evidence)
        return False
    keys = case.bench.kl(case.arm, passages, Order("switch", keys=layers))
    values = case.bench.kl(case.arm, passages, Order("switch", values=layers))
    evidence = (
        f"The KL is {keys:.2g} with only keys in the format, and {values:.2g} with only values."
    )
    # A switched layer does not use the engine's attention kernel.
    if _CLEARLY * (keys + values) < (whole := fmean(map(fmean, case.series[:2]))):
        evidence += f" With both, and the engine's own kernel, it is {whole:.2g}."
        case.find("Neither keys nor values account for the loss. Suspect the kernel.", evidence)
        return False
    tensor: TensorName = "both"
    if max(keys, values) > _CLEARLY * min(keys, values):
        tensor = "keys" if keys > values else "values"
    where = "in both keys and values" if tensor == "both" else f"mostly in the {tensor}"
    case.find(f"The loss is {where}.", evidence, tensor=tensor)
    return True
