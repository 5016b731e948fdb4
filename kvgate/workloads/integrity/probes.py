"""The integrity probes. docs/integrity.md says which fault each is for."""

from __future__ import annotations

import secrets
from collections.abc import Awaitable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from kvgate.checks.base import Judge, Terms
from kvgate.checks.integrity import AnyRightJudge, IntegrityJudge
from kvgate.client import together
from kvgate.observations import Item, Observation
from kvgate.results import CellResult, Row
from kvgate.servers import ENGINES
from kvgate.workloads.integrity.base import REPLY_TOKENS, Answer, Probe

if TYPE_CHECKING:
    from kvgate.client import Client
    from kvgate.profiles.schema import Arm

# A multiple of every usual block size, for a server that does not show its own.
_ASSUMED_BLOCK = 128
_LONG_TRIES, _WRAP_SHARE, _WRAP_BUDGETS = 3, 1.1, 4


def _hit(client: Client, warm: Answer) -> dict[str, float]:
    if client.attestation.prefix_caching is False:
        flag = ENGINES[client.arm.engine].no_prefix_cache_flag
        if client.attestation.engine == "embedded" or flag in client.arm.args:
            return {}
        meant = f"put {flag} in its args, or " if flag else ""
        raise client.invalid(
            f"has prefix caching off, so no request can be warm. If that is meant, {meant}"
            "leave this probe out"
        )
    if warm.cached_tokens is None:
        raise client.invalid(
            "gave no cached_tokens count, so no hit can be proved. Start vLLM with "
            "--enable-prompt-tokens-details"
        )
    return {"hit": float(warm.cached_tokens > 0)}


class Warm(Probe):
    control = "cold"

    async def ask(self, client: Client, item: Item, reference: Observation | None) -> Observation:
        salt = secrets.token_hex(8)
        cold = await self.answer(client, item.prompt, item.answer, cache_salt=salt)
        warm, *others = await self.again(client, item, salt)
        worst = min([warm, *others], key=lambda answer: answer.score)
        return self.observed(item, worst, cold, **_hit(client, warm))

    async def again(self, client: Client, item: Item, salt: str) -> list[Answer]:
        """Return the item's warm answer, and any further answers to it."""
        return [await self.answer(client, item.prompt, item.answer, cache_salt=salt)]

    def describe(self, result: CellResult, rows: Sequence[Row]) -> None:
        if "hit" not in rows[0].arm.metrics:
            result.notes.append(f"{result.arm} has prefix caching off, so no request was warm")


class _InBursts(Probe):
    control = "cold, alone"

    def concurrency(self, index: int) -> int:
        return 1

    def prompt_tokens(self) -> int:
        return self.budget * (1 + self.settings.burst) * self.settings.length


class Bursts(_InBursts, Warm):
    """The item twice, warm and cold, among other cold prompts. The worse of the two counts."""

    async def again(self, client: Client, item: Item, salt: str) -> list[Answer]:
        codes = [self.other_code(item, number) for number in range(self.settings.burst - 2)]
        requests = [self.answer(client, self.prompt(c, c), c, cache_salt=salt) for c in codes]
        # The warm one goes last, so that it joins a batch that is still prefilling.
        for each in (secrets.token_hex(8), salt):
            requests.append(self.answer(client, item.prompt, item.answer, cache_salt=each))
        return (await together(requests))[:-3:-1]


class Isolation(_InBursts):
    """Prompts that are equal but for their codes, and so share a cached opening."""

    async def ask(self, client: Client, item: Item, reference: Observation | None) -> Observation:
        def request(code: str, salt: str) -> Awaitable[Answer]:
            return self.answer(client, self.prompt(item.id, code, depth=0.5), code, cache_salt=salt)

        alone, salt = await request(item.answer, secrets.token_hex(8)), secrets.token_hex(8)
        first, *codes = [self.other_code(item, n) for n in range(self.settings.burst - 1)]
        await request(first, salt)
        burst = await together(request(code, salt) for code in [*codes, item.answer])
        return self.observed(item, burst[-1], alone)


class Boundaries(Probe):
    control = "mid-block"

    @property
    def slices(self) -> Sequence[str]:
        return ["kB-1", "kB", "kB+1"]

    def item(self, index: int) -> Item:
        return replace(super().item(index), slice=self.slices[index % 3])

    def minimum_items(self, alpha: float) -> int | None:
        return max(3, super().minimum_items(alpha) or 0)

    async def ask(self, client: Client, item: Item, reference: Observation | None) -> Observation:
        block = client.attestation.block_size or 1
        block = block if block > 1 else _ASSUMED_BLOCK  # with no pages, kernels still have tiles
        edge = max(block, (self.settings.length - 1) // block * block)
        lengths = edge + item.facts["index"] % 3 - 1, edge - block // 2
        tested, control = [
            await self.answer(client, self.prompt(f"{item.id}/{n}", item.answer, n), item.answer)
            for n in lengths
        ]
        return self.observed(item, tested, control)


class Wrap(Probe):
    """The first probes, again, after more tokens than the pool holds have gone through it."""

    control = "before the wrap"

    @property
    def budget(self) -> int:
        # Every item is asked before the first is judged, so a large budget would only cost.
        return min(
            self.settings.items, _WRAP_BUDGETS * (self.minimum_items(0.05) or self.settings.items)
        )

    async def warm_up(self, client: Client) -> None:
        pool = self.settings.pool_tokens or client.attestation.kv_capacity_tokens
        if pool is None:
            raise client.invalid("does not show its KV capacity. Set integrity.pool_tokens")
        self._salt, self._before = secrets.token_hex(8), dict[str, Answer]()
        # Only whole blocks stay cached. A partial one is handed out again at once.
        block = client.attestation.block_size or _ASSUMED_BLOCK
        kept = self.settings.length // block * block or self.settings.length
        fillers = int(_WRAP_SHARE * pool / kept) + self.settings.burst
        if client.attestation.engine == "embedded" and not client.attestation.prefix_caching:
            fillers = 0  # it then keeps nothing from one request to the next
        numbers = iter(range(max(self.budget, fillers + 1)))

        async def fill() -> None:
            for item in map(self.item, numbers):
                if item.facts["index"] < self.budget:
                    self._before[item.id] = await self._ask(client, item)
                else:
                    self.codes.add(item.answer)
                    await client.complete(item.prompt, 1, cache_salt=self._salt)

        await together(fill() for _ in range(self.settings.burst))

    async def _ask(self, client: Client, item: Item) -> Answer:
        return await self.answer(client, item.prompt, item.answer, cache_salt=self._salt)

    async def ask(self, client: Client, item: Item, reference: Observation | None) -> Observation:
        after = await self._ask(client, item)
        if item.facts["index"] == 0 and after.cached_tokens:
            raise client.invalid(
                "still has the first probe cached, so its pool has not wrapped. Raise "
                "integrity.pool_tokens"
            )
        return self.observed(item, after, self._before[item.id])


class Long(Probe):
    """The needle lies near the end, where any working model finds it."""

    control = "the right answer"

    @property
    def budget(self) -> int:
        return _LONG_TRIES

    def minimum_items(self, alpha: float) -> int:
        return 1

    def concurrency(self, index: int) -> int:
        return 1

    async def ask(self, client: Client, item: Item, reference: Observation | None) -> Observation:
        if (context := client.attestation.max_context) is None:
            raise client.invalid("does not show its maximum context. Remove 'long' from the probes")
        length = context - REPLY_TOKENS - 1
        prompt = self.prompt(item.id, item.answer, length, depth=max(0, 1 - 200 / length))
        return self.observed(item, await self.answer(client, prompt, item.answer), tokens=length)

    def judge(self, terms: Terms) -> Judge:
        return IntegrityJudge(AnyRightJudge())


class Chunks(Probe):
    """The same items on a second server, which differs from the arm in its chunk size alone."""

    control = "its usual chunks"

    requests = 1

    def cannot_run_on(self, arm: Arm) -> str | None:
        return arm.url and f"{self.name}, since it restarts the server, which a URL does not allow"

    async def warm_up(self, client: Client) -> None:
        flags = {word.partition("=")[0].replace("_", "-") for word in client.arm.args}
        if clash := flags.intersection(ENGINES[client.arm.engine].chunk_flags):
            raise client.invalid(f"has {clash.pop()} in its args. Use chunk_size, which can vary")

    def check_reference(self, seen: Sequence[Observation], alpha: float | None) -> None:
        """The second server is the one under test, so its scores have no floor."""

    def variant(self, arm: Arm) -> Arm:
        size = self.settings.small_chunk
        return arm.model_copy(update={"chunk_size": size, "variant": f"chunks of {size}"})

    async def ask(self, client: Client, item: Item, reference: Observation | None) -> Observation:
        salt = secrets.token_hex(8)
        return self.observed(
            item, await self.answer(client, item.prompt, item.answer, cache_salt=salt)
        )

    def pair(
        self, seen: Observation, other: Observation | None
    ) -> tuple[Observation, Observation | None]:
        assert other is not None
        return super().pair(other, seen)
