"""The probes of a pool that is full. Each proves from the engine's metrics that it was."""

import asyncio
import secrets
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import replace

from kvgate.core import CellResult, Figure, Item, Observation, Row
from kvgate.profiles.schema import Arm
from kvgate.servers import Client, Installation, Needs, together
from kvgate.servers.engines import ENGINES
from kvgate.servers.gauges import Gauges
from kvgate.workloads.assertions import AssertionJudge
from kvgate.workloads.drift.methods import forcing_fields
from kvgate.workloads.integrity.base import REPLY_TOKENS, Answer, Probe, held_against
from kvgate.workloads.integrity.filling import POLL_S, Filler, gauges
from kvgate.workloads.integrity.judge import TierJudge
from kvgate.workloads.integrity.probes import WRAP_ROUNDS
from kvgate.workloads.judges.base import Judge, Terms

_USUAL_LENGTH = 512
_WAVE = 32
_NEARLY_FULL = 0.9
_TRIES = 3
_CANCEL_AFTER_S = 0.01


class _UnderPressure(Probe):
    def cannot_run_on(self, arm: Arm) -> str | None:
        if arm.url or ENGINES[arm.engine].shows_pressure:
            return None
        return f"{self.name}, since the {arm.engine} engine does not show how full its pool is"

    def concurrency(self, index: int) -> int:
        return 1

    def uses(self, installed: Installation) -> str:
        return "greedy completions, and the engine's metrics"

    async def warm_up(self, client: Client) -> None:
        await gauges(client)
        self.filler = Filler(client, self.settings.pool_tokens, self.item(0).prompt)


class _InWaves(_UnderPressure):
    """Items meet the pressure together, since making it takes long."""

    async def warm_up(self, client: Client) -> None:
        await super().warm_up(client)
        self._seen: dict[str, Observation] = {}
        block = client.attestation.block_size or 1
        self.length = max(min(self.settings.length, _USUAL_LENGTH), 2 * block + 1)

    @abstractmethod
    def wave_size(self) -> int: ...

    @abstractmethod
    async def wave(self, client: Client, items: Sequence[Item]) -> list[Observation]: ...

    async def ask(self, client: Client, item: Item, reference: Observation | None) -> Observation:
        if item.id not in self._seen:
            first = item.facts["index"]
            items = [self.item(number) for number in range(first, first + self.wave_size())]
            self._seen = {seen.id: seen for seen in await self.wave(client, items)}
        return self._seen[item.id]

    def own_prompt(self, item: Item) -> list[int]:
        return self.prompt(item.id, item.answer, self.length)


class Preemption(_InWaves):
    """Requests that fit only as they begin, beside others that hold the rest of the pool.

    The second half of each needle is decoded by force. So it answers after its preemption.
    """

    schedule = held_against("with room")

    @property
    def needs(self) -> Needs:
        return Needs(forced_decoding=True)

    def wave_size(self) -> int:
        return max(2, min(_WAVE, self.filler.pool // (4 * self.length)))

    async def warm_up(self, client: Client) -> None:
        await super().warm_up(client)
        self._forces = True
        item = self.item(-1)
        prompt = self.own_prompt(item)
        reply = await client.complete(prompt[:8], 16, **_forcing(client, prompt[:8], prompt[-16:]))
        self._forces = self.model.decode(prompt[-12:]).strip() in reply.text

    async def wave(self, client: Client, items: Sequence[Item]) -> list[Observation]:
        controls = await together(self._answer(client, item) for item in items)
        if not all(is_whole for _, is_whole in controls):
            raise client.invalid("ends replies early even with room. It must honour ignore_eos")
        for _ in range(_TRIES):
            answers, preemptions, fullest = await self._squeezed(client, items)
            if preemptions and fullest >= _NEARLY_FULL:
                break
        else:
            raise client.invalid(
                f"had {preemptions:g} preemptions with its pool {fullest:.0%} full, so the probe "
                "proves nothing. Raise its limit on requests, or give it a smaller pool"
            )
        # A reply that was cut short marks them all, so that no early stop can miss it.
        cut = sum(not is_whole for _, is_whole in answers)
        facts = {"cut": cut, "preemptions": preemptions / len(items), "fullest": fullest}
        return [
            self.observed(item, answer, control, **facts)
            for item, (answer, _), (control, _) in zip(items, answers, controls, strict=True)
        ]

    async def _squeezed(
        self, client: Client, items: Sequence[Item]
    ) -> tuple[list[tuple[Answer, bool]], float, float]:
        """Return the answers, the preemptions among them, and the pool's highest use."""
        opening = self.length // 2 if self._forces else self.length
        async with AsyncExitStack() as holders:
            await self.filler.hold(holders, len(items) * (opening + self.length // 8))
            seen = [await gauges(client)]
            asked = [asyncio.create_task(self._answer(client, item)) for item in items]
            answers = asyncio.create_task(together(asked))
            # The holders grow too, and would keep the last ones waiting for good.
            while sum(task.done() for task in asked) < len(items) / 4:
                await asyncio.sleep(POLL_S)
                seen.append(await gauges(client))
                if seen[-1].preemptions - seen[0].preemptions >= len(items):
                    break
        found = await answers
        preemptions = (await gauges(client)).preemptions - seen[0].preemptions
        return found, preemptions, max(each.usage for each in seen)

    async def _answer(self, client: Client, item: Item) -> tuple[Answer, bool]:
        """Return the answer, and whether the reply is whole."""
        needle = self.own_prompt(item)
        cut = self.length // 2 if self._forces else self.length
        prompt, text = needle[:cut], needle[cut:]
        count = self.length // 2 + 1 + REPLY_TOKENS
        self.codes.add(item.answer)
        fields = _forcing(client, prompt, text) if text else {"ignore_eos": True}
        reply = await client.complete(prompt, count, cache_salt=secrets.token_hex(8), **fields)
        question = self.model.decode(needle[-4:]).strip()
        own = reply.text.partition(self.model.decode(text).strip()[-60:])[2] if text else reply.text
        # With no forcing, what follows the answer is only there to fill the pool.
        own = own.partition(question)[0][: 4 * REPLY_TOKENS]
        return self.graded(replace(reply, text=own), item.answer), reply.completion_tokens == count

    def describe(self, result: CellResult, rows: Sequence[Row]) -> None:
        seen = [row.arm.metrics for row in rows]
        result.figures += [
            Figure(name="preemptions", value=round(sum(m["preemptions"] for m in seen)), unit=""),
            Figure(name="pool at its fullest", value=100 * seen[0]["fullest"], unit="%"),
        ]
        if not self._forces:
            result.notes.append(
                f"UNCHECKED: {result.arm} has no forced decoding, so its answers came before its "
                "preemptions, and only its replies' lengths after them"
            )


def _forcing(client: Client, prompt: list[int], text: list[int]) -> dict[str, object]:
    return {"ignore_eos": True, **forcing_fields(client, prompt, text)}


class Cancel(_UnderPressure):
    """Requests are dropped while they wait, prefill and decode."""

    schedule = held_against("the idle pool")

    @property
    def budget(self) -> int:
        return 1

    def minimum_items(self, alpha: float) -> int:
        return 1

    def prompt_tokens(self) -> int:
        return 2 * self.settings.burst * self.settings.length

    async def ask(self, client: Client, item: Item, reference: Observation | None) -> Observation:
        filler = self.filler
        before = await filler.settled(_is_idle)
        if not _is_idle(before):
            raise client.invalid("has other requests running, so no leak could be told. Stop them")
        length = self.settings.length
        count = max(1, min(self.settings.burst, filler.pool // (4 * length)))
        prompts = [filler.prompt(number, length) for number in range(2 * count)]

        async def hold(prompt: list[int]) -> None:
            await holders.enter_async_context(client.holding(prompt, filler.context - length))

        async with AsyncExitStack() as holders:
            await together(map(hold, prompts[:count]))
            during = await filler.settled(lambda now: now.usage > before.usage)
            for prompt in prompts[count:]:
                late = asyncio.create_task(hold(prompt))
                await asyncio.sleep(_CANCEL_AFTER_S)
                late.cancel()
                await asyncio.gather(late, return_exceptions=True)
        if not (during.running and during.usage > before.usage):
            raise client.invalid("showed no running request that held blocks, so none could leak")
        after = await filler.settled(lambda now: _is_idle(now) and now.usage <= before.usage)
        kept = max(round((after.usage - before.usage) * filler.pool), after.running + after.waiting)
        remark = f"{kept:,.0f} tokens of the pool stay in use, by {after.running:g} requests"
        return item.observed(max(kept, 0), remark=remark, metrics={"held": during.usage})

    def judge(self, terms: Terms) -> Judge:
        return AssertionJudge("release", "tokens that stay held")

    def describe(self, result: CellResult, rows: Sequence[Row]) -> None:
        held = round(rows[0].arm.metrics["held"] * self.filler.pool)
        result.figures.append(Figure(name="held before the cancelling", value=held, unit="tokens"))


def _is_idle(found: Gauges) -> bool:
    return not (found.running or found.waiting)


class Offload(_InWaves):
    """Prompts are pushed out of the pool, and must come back from the tier below it."""

    schedule = held_against("before the offload")

    def cannot_run_on(self, arm: Arm) -> str | None:
        if arm.url or self._is_due(arm):
            return super().cannot_run_on(arm)
        return f"{self.name}, since no flag in the args sets up an offloading tier"

    def _is_due(self, arm: Arm) -> bool:
        return self.is_named or ENGINES[arm.engine].offloads(arm)

    def wave_size(self) -> int:
        wanted = self.minimum_items(0.05) or self.budget
        return max(1, min(wanted, self.filler.pool // (4 * self.length)))

    async def warm_up(self, client: Client) -> None:
        await client.complete(self.item(-1).prompt, 1, cache_salt=secrets.token_hex(8))
        found = await client.gauges()
        self._has_tier = bool(found and (found.tier_queries or found.has_tier))
        if self._has_tier:
            await super().warm_up(client)
        elif self._is_due(client.arm):
            raise client.invalid("shows no offloading tier. Set one up, or leave this probe out")

    async def ask(self, client: Client, item: Item, reference: Observation | None) -> Observation:
        if self._has_tier:
            return await super().ask(client, item, reference)
        return item.observed(0)

    async def wave(self, client: Client, items: Sequence[Item]) -> list[Observation]:
        async def answers() -> list[Answer]:
            return [
                await self.answer(client, self.own_prompt(item), item.answer, cache_salt=salt)
                for item in items
            ]

        salt = secrets.token_hex(8)
        controls = await answers()
        for share in WRAP_ROUNDS:
            await self.filler.push_through(share * self.filler.pool)
            before = await gauges(client)
            again = await answers()
            after = await gauges(client)
            if after.pool_hits - before.pool_hits < len(items) * self.length / 10:
                break
        else:
            raise client.invalid("keeps its prompts in the pool. Raise integrity.pool_tokens")
        from_tier = after.tier_hits - before.tier_hits
        return [
            self.observed(
                item,
                answer,
                control,
                hit=answer.was_hit and from_tier > 0,
                from_tier=from_tier / len(items),
            )
            for item, answer, control in zip(items, again, controls, strict=True)
        ]

    def judge(self, terms: Terms) -> Judge:
        return TierJudge(super().judge(terms))

    def describe(self, result: CellResult, rows: Sequence[Row]) -> None:
        if not self._has_tier:
            result.notes.append(f"UNCHECKED: {result.arm} shows no offloading tier to test")
            return
        tokens = round(sum(row.arm.metrics["from_tier"] for row in rows))
        result.figures.append(Figure(name="served by the tier", value=tokens, unit="tokens"))
