import pytest

from kvgate import Cell, CellResult, Client, Item, Observation, ScoreSettings, ScoreWorkload
from kvgate.stats import Verdict, compare_paired


class RecallSettings(ScoreSettings):
    lines: int = 20


class Recall(ScoreWorkload):
    gate = "recall"
    Settings = RecallSettings

    def item(self, index: int) -> Item:
        value = str(self.random(index).randrange(1000, 9999))
        text = f"PORT = {value}\n" + "pass\n" * self.settings.lines + "# PORT ="
        return Item(self.item_id(index), self.model.encode(text), value)

    async def ask(self, client: Client, item: Item, reference: Observation | None) -> Observation:
        reply = await client.complete(item.prompt, max_tokens=6)
        return item.observed(float(reply.text.split()[:1] == [item.answer]), reply=reply.text)


class Live(Recall):
    gate = "live"
    measures_reference = True
    relies_on_hits = False

    @property
    def stands_alone(self) -> bool:
        return not super().stands_alone


@pytest.mark.kv_gate(workload=Recall)
def test_recall(kv_cell: Cell) -> None:
    result = kv_cell.measure()
    assert isinstance(result, CellResult)
    scores = [row.reference.value for row in result.rows], [row.arm.value for row in result.rows]
    result.assert_passed()
    assert compare_paired(*scores, margin=0.4).verdict is Verdict.PASS


@pytest.mark.kv_gate(workload=Live)
def test_live(kv_cell: Cell) -> None:
    assert (Live.is_timing, Live.needs_server, Live.control) == (False, True, None)
    kv_cell.measure().assert_passed()
