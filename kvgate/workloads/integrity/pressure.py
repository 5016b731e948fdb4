"""What the probes of a full pool share. Each proves from the engine's metrics that it was."""

from abc import abstractmethod
from collections.abc import Sequence

from kvgate.core import Item, Observation
from kvgate.profiles.schema import Arm
from kvgate.servers import Client, Installation
from kvgate.servers.engines import ENGINES
from kvgate.workloads.integrity.base import Probe
from kvgate.workloads.integrity.filling import Filler, gauges

_USUAL_LENGTH = 512


class UnderPressure(Probe):
    def cannot_run_on(self, arm: Arm) -> str | None:
        if ENGINES[arm.engine].shows_pressure or (arm.url and self.is_named):
            return None
        return f"{self.name}, since the {arm.engine} engine does not show how full its pool is"

    def concurrency(self, index: int) -> int:
        return 1

    def uses(self, installed: Installation) -> str:
        return "greedy completions, and the engine's metrics"

    async def warm_up(self, client: Client) -> None:
        await gauges(client)
        self.filler = Filler(client, self.settings.pool_tokens, self.item(0).prompt)


class InWaves(UnderPressure):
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
