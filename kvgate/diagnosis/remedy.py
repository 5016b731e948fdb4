"""For a format that is just too lossy: find a few layers to keep in full precision."""

import json
from bisect import bisect_left
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from kvgate.core.diagnosis import Remedy
from kvgate.core.text import is_secret_name
from kvgate.diagnosis.case import Case, listed
from kvgate.diagnosis.passages import Passage
from kvgate.diagnosis.skipping import flag_words, skipped, skipping, without_flag
from kvgate.profiles.schema import Arm, ArmSettings
from kvgate.servers.tap import Order

# In budgets. The gate proves its budget only if few documents are over it, which takes a mean of
# about _HOLDS. A set does better on the documents that chose it, so the search aims lower.
_HOLDS = 0.7
_FIRST_AIM = 0.5
_LATER_AIM = 0.9 * _HOLDS
_DOCUMENTS = 4
_ROUNDS = 3
_APART = 3
_ROUNDING = 0.01  # in budgets
_RANKING = 2, 32
"""Documents and positions."""
Fits = Callable[[Collection[int]], bool]


def search(case: Case) -> list[int] | None:
    """Return the remedy's layers, if there is one, with the one that it needs most first."""
    count = 0 if case.tapped else case.selection.model.layer_count
    layers = case.tapped or [n for n in range(count) if str(n) not in skipped(case.arm)]
    passages = [*case.surveyed, *case.fresh(_DOCUMENTS)][:_DOCUMENTS]
    trials = len(layers) + len(layers).bit_length()
    positions = trials * sum(len(each.text) for each in passages)
    what = "looking for layers to keep exact, which Ctrl-C or --no-remedy leaves out"
    case.step(what, positions=positions, starts=1 if case.tapped else trials)
    case.bench.learn(passages)
    search = _Search(case, passages)
    ranked = sorted(layers, key=search.loss_alone, reverse=True) if case.tapped else layers
    budget = case.settings.max_kl
    for _ in range(_ROUNDS):
        kept = smallest(ranked, search.fits, lambda kept: offer(case, kept))
        if len(kept) == len(layers):
            case.diagnosis.remedy = None
            case.find(
                "No layer can stay in this format within the budget.",
                f"No set short of all {len(layers)} brings the mean KL to {search.aim:.2g}.",
            )
            return None
        found = _prove(case, kept)
        if case.tapped and not _flag_works(case, kept, search):
            return None
        if found <= _HOLDS * budget:
            _announce(case, kept, search, found)
            return [layer for layer in ranked if layer in kept]
        case.progress(f"on other documents that gives {found:.2g}, so the search aims lower")
        search.aim = search.mean_kl(kept) * _LATER_AIM * budget / found
    case.diagnosis.remedy = None
    case.find(
        "No set of layers was found that holds drift within its budget.",
        f"With {listed(kept)} exact, the mean KL on other documents is {found:.2g}.",
    )
    return None


def smallest(
    ranked: Sequence[int], fits: Fits, on_better: Callable[[list[int]], None]
) -> list[int]:
    """Return a set that fits, and does not without any one of its layers. All of them fit."""
    count = bisect_left(range(len(ranked)), True, key=lambda count: fits(ranked[:count]))
    kept = list(ranked[:count])
    before = None
    while kept != before:  # errors can cancel, so one drop may allow another
        before = kept
        on_better(sorted(kept))
        for layer in reversed(before):
            if fits(fewer := [other for other in kept if other != layer]):
                kept = fewer
                on_better(sorted(kept))
    return sorted(kept)


class _Search:
    def __init__(self, case: Case, passages: Sequence[Passage]) -> None:
        self._case = case
        self.passages = passages
        self.aim = _FIRST_AIM * case.settings.max_kl
        self.kls: dict[frozenset[int], list[float]] = {}

    def loss_alone(self, layer: int) -> float:
        self._case.progress(f"ranking layer {layer} of {len(self._case.tapped)}")
        passages = [each.first(_RANKING[1]) for each in self.passages[: _RANKING[0]]]
        return self._case.bench.kl(self._case.arm, passages, Order("switch", (layer,), (layer,)))

    def fits(self, kept: Collection[int]) -> bool:
        kls = self.kls.setdefault(frozenset(kept), [])
        arm, order = keeping(self._case, kept)
        allowed = self.aim * len(self.passages)
        while len(kls) < len(self.passages) and sum(kls) <= allowed:
            kls.append(self._case.bench.kl(arm, [self.passages[len(kls)]], order))
            self._case.progress(f"with {len(kept)} layers exact, the KL so far is {fmean(kls):.2g}")
        return sum(kls) <= allowed

    def mean_kl(self, kept: Collection[int]) -> float:
        return fmean(self.kls[frozenset(kept)])


def keeping(case: Case, kept: Collection[int]) -> tuple[Arm, Order | None]:
    """Return the quickest way to have these layers exact."""
    if not case.tapped:
        return skipping(case.arm, kept), None
    lossy = tuple(layer for layer in case.tapped if layer not in kept)
    return case.arm, Order("switch", lossy, lossy)


def _prove(case: Case, kept: list[int]) -> float:
    """Return the worse mean KL of drift's two shapes, on a real start and unused documents."""
    groups = [case.fresh(2 * _DOCUMENTS)]
    if case.far != case.near:
        groups.append(case.fresh(_DOCUMENTS, case.far))
    passages = [passage for group in groups for passage in group]
    positions = 2 * sum(len(each.text) for each in passages)
    case.step(f"starting a server that keeps {listed(kept)}", starts=1, positions=positions)
    case.bench.learn(passages)
    return max(case.bench.kl(skipping(case.arm, kept), group) for group in groups)


def _flag_works(case: Case, kept: list[int], search: _Search) -> bool:
    """A user's cache that needs to see every layer is changed by the flag, and not by the tap."""
    switched = search.kls[frozenset(kept)][0]
    restarted = case.bench.kl(skipping(case.arm, kept), search.passages[:1])
    slack = _ROUNDING * case.settings.max_kl
    if restarted <= _APART * switched + slack and switched <= _APART * restarted + slack:
        return True
    case.find(
        "No remedy can be given: skipping layers changes more than those layers.",
        f"With {listed(kept)} switched to exact the KL is {switched:.2g}, and with the flag it is "
        f"{restarted:.2g}.",
        remedy=None,
    )
    return False


def offer(case: Case, kept: list[int]) -> None:
    flag = " ".join(flag_words(case.arm, kept))
    case.diagnosis.remedy = Remedy(layers=kept, flag=flag, arm=_table(case, kept))
    case.save()


def _announce(case: Case, kept: list[int], search: _Search, found: float) -> None:
    settle(
        case,
        kept,
        f"Keeping {listed(kept)} in full precision brings drift within its budget.",
        f"The mean KL is then {search.mean_kl(kept):.2g}, and {found:.2g} on a new server and "
        f"documents that the search did not use. Without any one of them the first figure is "
        f"over {search.aim:.2g}, which was the search's aim. The gate may pass with fewer, which "
        "--trim finds out.",
    )


def settle(case: Case, kept: list[int], sentence: str, evidence: str) -> None:
    """Make this the remedy, and say what it costs. A server has been started with it."""
    offer(case, kept)
    remedy = case.diagnosis.remedy
    assert remedy is not None
    arms = skipping(case.arm, kept), case.arm, case.bench.yardstick
    now, before, full = (case.bench.attested[arm.key].kv_capacity_tokens for arm in arms)
    remedy.finished, remedy.capacity_tokens, remedy.capacity_tokens_before = True, now, before
    case.find(sentence, evidence)
    if now and before:
        case.find(
            f"That costs {1 - now / before:.0%} of the KV capacity.",
            f"It goes from {before:,} to {now:,} tokens"
            + (f", against {full:,} for {arms[-1].key}." if full else "."),
        )


def _table(case: Case, kept: list[int]) -> str:
    """Return the arm as its profile would hold it: only what `[server]` does not give it."""
    profile, arm = case.selection.profile, case.arm
    shared = profile.plain_arm("auto").model_dump()
    own = arm.model_dump(include=set(ArmSettings.model_fields))
    fields = {"kv": arm.kv} | {key: value for key, value in own.items() if value != shared[key]}
    fields["args"] = [*without_flag(arm.args[len(shared["args"]) :]), *flag_words(arm, kept)]
    if "env" in fields:
        is_own = [name for name, value in arm.env.items() if value != shared["env"].get(name)]
        fields["env"] = {n: f"${n}" if is_secret_name(n) else arm.env[n] for n in is_own}
    lines = [
        f"{key} = {_toml(value)}" for key, value in (fields | arm.gates).items() if value != {}
    ]
    head = f'version = {profile.version}\nextends = "{profile.name}"\n\n'
    name = _toml(f"{arm.name}_mixed") if "." in arm.name or "+" in arm.name else f"{arm.name}_mixed"
    return head * case.selection.is_built_in + "\n".join([f"[arms.{name}]", *lines]).replace(
        f"{Path.home()}/", "$HOME/"
    )


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{_toml(k)} = {_toml(v)}" for k, v in value.items()) + " }"
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
