from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from statistics import fmean, median
from typing import Any, Self

import numpy as np

from kvgate.core.checks import Figure
from kvgate.core.errors import MeasurementError
from kvgate.core.model import Model, digest
from kvgate.core.observations import Item, Observation, Row
from kvgate.core.results import CellResult
from kvgate.profiles.schema import Arm
from kvgate.servers import Client, Installation, Needs
from kvgate.servers.engines.vllm.speculation import without_speculation
from kvgate.stats.divergence import kl_by_position
from kvgate.workloads.base import AtEachLength
from kvgate.workloads.drift import documents
from kvgate.workloads.drift.judge import DriftJudge, is_badly_hit
from kvgate.workloads.drift.methods import METHODS, PORTABLE, Tops, best_method, has_forcing_hook
from kvgate.workloads.drift.perplexity import LOSS
from kvgate.workloads.drift.rounding import FEWEST_DOCUMENTS, WithinRounding, format_mark, rounding
from kvgate.workloads.drift.settings import MOST_POSITIONS, DriftSettings
from kvgate.workloads.judges.base import Judge, Terms
from kvgate.workloads.judges.tail import TailJudge
from kvgate.workloads.scheduling import ScheduleRequest

_POSITION_GROUPS = 4
_FAR = 8
_REPEAT_NOISE = 0.01


class DocumentDrift(AtEachLength[DriftSettings]):
    """Both sides read one document, and their distributions are compared at each position."""

    gate = "drift"
    Settings = DriftSettings
    schedule = ScheduleRequest(live_reference=True, needs_reference=True, keep_cached=True)

    def __init__(self, settings: DriftSettings, model: Model, length: int, label: str = "") -> None:
        super().__init__(settings, model, length, label)
        self._own: list[list[int]] = []
        self._methods: dict[str, int] = {}
        """What each server is read by."""
        self._wanted = PORTABLE if settings.portable else None
        self._measures_rounding = False

    @classmethod
    def cells(cls, settings: DriftSettings, model: Model) -> Iterable[Self]:
        yield from super().cells(settings, model)
        positions = settings.far_positions
        if positions is None:
            positions = min(_FAR * settings.positions, MOST_POSITIONS)
        if settings.lengths and positions > settings.positions:
            length = min(settings.lengths)
            far = settings.model_copy(update={"positions": positions})
            yield cls(far, model, length, f"far-{length}")

    @property
    def needs(self) -> Needs:
        return Needs(forced_decoding=not self.settings.portable, top_logprobs=self.settings.top)

    def sides(self, arm: Arm, reference: Arm) -> tuple[Arm, Arm]:
        """A vLLM that speculates cannot be made to decode a given text."""
        return without_speculation(arm), without_speculation(reference)

    @property
    def private(self) -> bool:
        return bool(self.settings.documents) and self.settings.private

    @property
    def _noise_documents(self) -> int:
        fewest = FEWEST_DOCUMENTS if self._measures_rounding else 1
        return max(self.settings.noise_documents, fewest)

    def concurrency(self, index: int) -> int | None:
        return 1 if self._measures_rounding and index < self._noise_documents else None

    def choose_method(self, terms: Terms, baseline: Sequence[Observation]) -> None:
        self._measures_rounding = _may_be_one_format(terms) and self.settings.same_format_kl is None
        if baseline and not self.settings.portable:
            self._wanted = _method_of(baseline[0])

    @property
    def method(self) -> str:
        name = "" if self._wanted == PORTABLE else "forced"
        return f"{name} with rounding" if self._measures_rounding else name

    def uses(self, installed: Installation) -> str:
        if self._wanted == PORTABLE and not self.settings.portable:
            return "the portable method, as its baseline did"
        if self._wanted == PORTABLE or installed.forced_decoding is None:
            return "the portable method"
        return installed.forced_decoding

    def prepare(self, progress: Callable[[str], None]) -> None:
        if patterns := self.settings.documents:
            size = self.context_needed
            seed = self.settings.seed
            self._own = documents.from_files(self.model, patterns, size, seed)

    @property
    def budget(self) -> int:
        return min(self.settings.items, len(self._own) or self.settings.items)

    @property
    def context_needed(self) -> int:
        # The first position comes from the prefill, so it is fed and not counted.
        return self.length + self.settings.positions + 1

    def item(self, index: int) -> Item:
        if self._own:
            tokens = self._own[index]
        else:
            tokens = documents.generated(self.model, self.random(index), self.context_needed)
        repeats = index < self._noise_documents
        return Item(self.item_id(index), tokens, facts={"repeats": repeats})

    async def warm_up(self, client: Client) -> None:
        number = PORTABLE
        if self._wanted != PORTABLE:
            probe = self._probe(), self.settings.top, self._wanted
            number = await best_method(client, *probe, must_force=has_forcing_hook(client))
        self._methods[client.name] = number
        _one_method(set(self._methods.values()))

    def _probe(self) -> list[int]:
        return self.item(0).prompt

    async def ask(self, client: Client, item: Item, reference: Observation | None) -> Observation:
        number = self._methods[client.name]
        arguments = (
            client,
            item.prompt[: self.length],
            item.prompt[self.length :],
            self.settings.top,
        )
        method = list(METHODS.values())[number]
        tops, loss, _ = await method(*arguments)
        metrics = {"method": float(number)} | ({} if loss is None else {LOSS: loss})
        if self._measures_rounding:
            metrics |= format_mark(client)
        shows_noise = reference is None and item.facts["repeats"]
        if shows_noise and self._measures_rounding:
            metrics["noise"] = await rounding(client, method, *arguments[1:], tops)
        elif shows_noise:
            metrics["noise"] = fmean(self._kls(tops, (await method(*arguments)).tops))
        return item.observed(0.0, tops=tops, metrics=metrics)

    def pair(
        self, seen: Observation, other: Observation | None
    ) -> tuple[Observation, Observation | None]:
        assert other is not None
        kls = self._kls(other.tops, seen.tops)
        agreed = [likeliest(a) == likeliest(b) for a, b in zip(other.tops, seen.tops, strict=True)]
        kept = {name: value for name, value in seen.metrics.items() if name != "noise"}
        update = {
            "value": fmean(kls),
            "series": [float(f"{kl:.3g}") for kl in kls],
            "metrics": kept | {"top-1": fmean(agreed)},
            "tops": [],
        }
        return seen.model_copy(update=update), other.model_copy(update={"tops": []})

    def is_repeat(self, before: Observation, now: Observation) -> bool:
        return fmean(self._kls(before.tops, now.tops)) <= _REPEAT_NOISE * self.settings.max_kl

    def _kls(self, reference: Tops, arm: Tops) -> list[float]:
        return kl_by_position(reference, arm, self.settings.top)

    def judge(self, terms: Terms) -> Judge:
        terms = replace(terms, formats_differ=terms.formats_differ and not self.settings.lossless)
        settings = self.settings

        def judge_at(budget: float) -> Judge:
            most = max(budget, settings.max_kl)
            return TailJudge(
                terms,
                lambda terms: DriftJudge(terms, most, settings.max_ratio, budget),
                lambda row: is_badly_hit(row, terms.reference, budget),
                settings.tail,
                self.budget,
            )

        if not _may_be_one_format(terms):
            return judge_at(settings.max_kl)
        if settings.same_format_kl:
            return judge_at(settings.same_format_kl)
        return WithinRounding(judge_at, settings.max_kl, self._noise_documents)

    def minimum_items(self, alpha: float) -> int | None:
        return self.settings.fewest_items(alpha)

    def describe(self, result: CellResult, rows: Sequence[Row]) -> None:
        sides = [seen for row in rows for seen in (row.arm, row.reference, row.baseline) if seen]
        method = _one_method(set(map(_method_of, sides)))
        result.notes += [
            f"method: {method}",
            f"KL is from the top {self.settings.top} tokens, and so at most the true KL",
        ]
        if self._wanted == PORTABLE and not self.settings.portable:
            result.notes.append(
                "the method is that of the baseline: --update-baselines moves it to forced "
                "decoding, where the server has that"
            )
        kls = np.concatenate([row.arm.series for row in rows])
        nats = {"mean KL": kls.mean(), "median document": median(row.arm.value for row in rows)}
        nats |= {f"{p}th percentile position": np.percentile(kls, p) for p in (90, 99)}
        nats["worst position"] = kls.max()
        nats |= _by_position(rows)
        if noise := [seen.metrics["noise"] for seen in sides if "noise" in seen.metrics]:
            nats[f"noise floor ({result.reference} against itself)"] = max(noise)
        result.figures += [Figure(name=n, value=float(v), unit="nats") for n, v in nats.items()]
        agreement = 100 * fmean(row.arm.metrics["top-1"] for row in rows)
        result.figures.append(Figure(name="top-1 agreement", value=agreement, unit="%"))

    def identity(self) -> dict[str, Any]:
        own = {"prompts": digest(self._own)} if self._own else {}
        sizes = {"positions": self.settings.positions, "top": self.settings.top}
        return sizes | super().identity() | own


def _by_position(rows: Sequence[Row]) -> dict[str, float]:
    """Replies of different lengths have no positions in common to speak of."""
    lengths = {len(row.arm.series) for row in rows}
    if len(lengths) > 1 or min(lengths) < _POSITION_GROUPS:
        return {}
    kls = np.array([row.arm.series for row in rows])
    groups = np.array_split(np.arange(kls.shape[1]), _POSITION_GROUPS)
    return {f"mean KL at positions {g[0] + 1} to {g[-1] + 1}": kls[:, g].mean() for g in groups}


def _may_be_one_format(terms: Terms) -> bool:
    return terms.one_format or terms.has_endpoint


def _method_of(seen: Observation) -> int:
    number = seen.metrics.get("method", -1)
    if number not in range(len(METHODS)):
        raise MeasurementError(
            f"the item {seen.id} of the baseline names no method that this kvgate has. Upgrade "
            "kvgate, or measure it again with --update-baselines."
        )
    return int(number)


def _one_method(numbers: set[int]) -> str:
    """The ways of forced decoding take the same steps, so they compare with each other."""
    names = [list(METHODS)[number] for number in sorted(numbers)]
    if len(names) > 1 and PORTABLE in numbers:
        raise MeasurementError(
            f"the sides were not all read by one method: {' against '.join(names)}. Give the "
            "servers the same flags, update the baseline, or set portable = true in [drift]."
        )
    return " and ".join(names)


def likeliest(top: dict[str, float]) -> str:
    return max(sorted(top), key=top.__getitem__)
