import itertools
import random
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import Field, field_validator

from kvgate.core import Count, Item, Model, Observation, Row, Tokens
from kvgate.profiles.gates import GateSettings
from kvgate.profiles.schema import Arm
from kvgate.servers import Client, Installation, Reply, RequestError
from kvgate.workloads.base import AtEachLength
from kvgate.workloads.judges.base import Judge, Terms
from kvgate.workloads.judges.tail import TailJudge, TailSettings
from kvgate.workloads.judges.times import Spikes, TimingJudge, with_reference_times
from kvgate.workloads.scheduling import ScheduleRequest

Threshold = Annotated[float, Field(gt=0, le=100)]
_UNIQUE_TOKENS = 8
# Some engines reuse a single shared token, so first tokens are counted off and not drawn.
_OPENINGS = itertools.count(random.SystemRandom().randrange(1 << 30))
# Assumed where a server does not show its own. Some hybrid models have blocks of over 500.
_LARGE_BLOCK = 1024
_RESIDUAL_ALLOWANCE = 256


class TimingSettings(TailSettings):
    """The table of a gate with times."""

    per_arm: ClassVar[tuple[str, ...]] = ("items", "threshold", "baseline_threshold", "tail")

    items: Count = 120
    lengths: Annotated[list[Annotated[Tokens, Field(ge=32)]], Field(min_length=1)]
    threshold: Threshold
    baseline_threshold: Threshold | None = None
    absolute: bool = False
    warmups: Annotated[int, Field(ge=1, le=100)] = 2
    token_range: Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=2, max_length=2)] = [
        100, 10_000,
    ]  # fmt: skip

    @field_validator("token_range")
    @classmethod
    def _wide(cls, span: list[int]) -> list[int]:
        if span[1] - span[0] < 16:
            raise ValueError("must span 16 ids or more, as in [100, 10000]")
        return span

    @classmethod
    def for_arm(cls, table: Mapping[str, Any], arm: Arm, gate: str, where: str) -> Self:
        # An arm that may be slower than its reference may still not be slower than it was.
        shared = {"baseline_threshold": table["threshold"]} if "threshold" in table else {}
        return super().for_arm(shared | dict(table), arm, gate, where)


Times = TypeVar("Times", bound=TimingSettings)


class TimingWorkload(AtEachLength[Times]):
    """A workload whose observations are times. Prompts are random ids, so it needs no tokenizer."""

    Settings: ClassVar[type[GateSettings]] = TimingSettings
    schedule = ScheduleRequest(timed=True, live_reference=True)
    metrics: ClassVar[dict[str, str]]
    """The gated metrics, with their units."""

    def __init__(self, settings: Times, model: Model, length: int, label: str = "") -> None:
        super().__init__(settings, model, length, label)
        # Only absolute times say anything with no reference beside them.
        self.schedule = replace(self.schedule, needs_reference=not settings.absolute)

    @property
    def context_needed(self) -> int:
        return self.length + 1

    def concurrency(self, index: int) -> int:
        return 1

    def item(self, index: int) -> Item:
        return Item(self.item_id(index), self.tokens(self.random(index), self.length))

    def tokens(self, rng: random.Random, count: int) -> list[int]:
        return rng.choices(range(*self.settings.token_range), k=count)

    def uses(self, installed: Installation) -> str:
        return "streamed completions, timed at the socket"

    async def warm_up(self, client: Client) -> None:
        for number in range(self.settings.warmups):
            await self.ask(client, self.item(-1 - number), None)

    async def cold(self, client: Client, prompt: list[int], max_tokens: int, **body: Any) -> Reply:
        """Stream a reply to a prompt that no server has seen, and prove that it was cold."""
        # Not seeded: a server that outlives a run must not know the next run's prompts.
        unseen = self.tokens(random.SystemRandom(), _UNIQUE_TOKENS) + prompt[_UNIQUE_TOKENS:]
        low, high = self.settings.token_range
        unseen[0] = low + next(_OPENINGS) % (high - low)
        reply = await timed(client, unseen, max_tokens, **body)
        if reply.cached_tokens:
            raise client.invalid(f"was not cold: {reply.cached_tokens} prompt tokens were cached")
        if reply.cached_tokens is None and client.attestation.prefix_caching is not False:
            raise client.invalid(
                "gave no cached_tokens count, so the sample is not proved cold. Start vLLM with "
                "--enable-prompt-tokens-details"
            )
        return reply

    async def prove_hits_are_reported(self, client: Client) -> None:
        """A count that is always 0 would prove nothing."""
        found = client.attestation
        if found.prefix_caching is False or "reports hits" in client.known:
            return
        size = 2 * (found.block_size or _LARGE_BLOCK) + _RESIDUAL_ALLOWANCE
        probe = self.tokens(random.SystemRandom(), min(size, (found.max_context or size + 2) - 2))
        await timed(client, probe, 1)
        if not (count := (await timed(client, probe, 1)).cached_tokens):
            raise client.invalid(
                f"reports {'no count of' if count is None else 0} cached tokens for a repeated "
                f"prompt of {len(probe)}, so no sample can be proved cold. Start vLLM with "
                "--enable-prompt-tokens-details, or with prefix caching off"
            )
        client.known.add("reports hits")

    def judge(self, terms: Terms) -> Judge:
        settings = self.settings
        stored = settings.baseline_threshold or settings.threshold
        effect = stored if terms.same_format else settings.threshold
        spikes = Spikes(self.metrics, effect if terms.reference else stored)
        stored_spikes = Spikes(self.metrics, stored)

        def is_badly_hit(row: Row) -> bool:
            """A spike of shared code is on both sides, and only the baseline lacks it."""
            if settings.absolute and row.reference and row.baseline:
                return spikes(row) | stored_spikes(Row(arm=row.arm, baseline=row.baseline))
            return spikes(row)

        return TailJudge(
            terms,
            lambda terms: TimingJudge(
                terms, self.metrics, effect, stored, absolute=settings.absolute
            ),
            is_badly_hit,
            settings.tail,
            self.budget,
        )

    def minimum_items(self, alpha: float) -> int | None:
        return self.settings.fewest_items(self.budget, alpha)

    def baseline_item(self, row: Row, reference: str) -> Observation:
        return with_reference_times(row, reference, list(self.metrics))


async def timed(client: Client, prompt: list[int], max_tokens: int, **body: Any) -> Reply:
    """Stream exactly `max_tokens` tokens."""
    try:
        reply = await client.complete(prompt, max_tokens, stream=True, ignore_eos=True, **body)
    except RequestError as error:
        if error.refused and "vocab" in str(error):
            error.args = (f"{error}. Set the gate's token_range to ids that the model has",)
        raise
    if reply.completion_tokens != max_tokens:
        raise client.invalid(
            f"was asked for {max_tokens} tokens, but usage.completion_tokens is "
            f"{reply.completion_tokens}. It must honour ignore_eos"
        )
    return reply
