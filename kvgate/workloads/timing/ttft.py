from collections.abc import Sequence

from kvgate.analysis import context_cap
from kvgate.core import CellResult, Figure, Item, Observation, Row
from kvgate.servers import Client
from kvgate.workloads.timing.base import TimingSettings, TimingWorkload


class TtftSettings(TimingSettings):
    cap: context_cap.CapStudy | None = None


class Ttft(TimingWorkload[TtftSettings]):
    """Cold time to first token, one request at a time."""

    gate = "ttft"
    Settings = TtftSettings
    metrics = {"TTFT": "s"}

    async def warm_up(self, client: Client) -> None:
        cap = client.arm.max_context
        found = client.attestation.max_context
        if self.settings.cap is not None and cap is not None and found not in (None, cap):
            raise client.invalid(f"has a maximum context of {found}, not the study's cap of {cap}")
        await self.prove_hits_are_reported(client)
        await super().warm_up(client)

    async def ask(self, client: Client, item: Item, reference: Observation | None) -> Observation:
        seconds = (await self.cold(client, item.prompt, 1)).token_times[0]
        return item.observed(seconds, metrics={"TTFT": seconds})

    def describe(self, result: CellResult, rows: Sequence[Row]) -> None:
        pairs = [(row.reference.value, row.arm.value) for row in rows if row.reference]
        if self.settings.cap is None or not pairs:
            return
        reference, arm = ([pair[side] for pair in pairs] for side in (0, 1))
        result.figures += context_cap.figures(self.settings.cap, self.length, reference, arm)
        result.figures += [
            Figure(name=f"sample {number} of {name}", value=value, unit="s")
            for name, values in ((result.reference, reference), (result.arm, arm))
            for number, value in enumerate(values)
        ]
        result.notes.append(context_cap.CAVEAT)
