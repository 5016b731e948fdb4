"""The reference is asked only where it matters, and each server starts once."""

import re

import pytest
from model_configs import LAGUNA

from kvgate.cli import main
from kvgate.run.ahead import EarlyItems
from kvgate.servers.endpoint import Endpoint
from kvgate.servers.engines.vllm.evidence import read_facts
from kvgate.workloads.needle import Needle

FEWEST = 70


def asked(project, kv):
    return [event["prompt"] for event in project.events("request") if event["kv"] == kv]


@pytest.mark.parametrize("gib", [24, 80])
def test_a_perfect_arm_is_proved_with_one_start_and_no_item_to_spare(gpu, gib):
    project = gpu(gib=gib)
    run = project.run()
    assert (run.verdicts, project.starts, len(asked(project, "fp8"))) == (["pass"], ["fp8"], FEWEST)
    effect = run.checks["effect"]
    assert (effect["unopposed"], effect["other_value"], effect["upper"]) == (True, None, None)
    assert not any(row["reference"] for row in run.cell["rows"])
    assert re.search(r"100\.0 vs - +no loss +\[-4\.99, open\] +-5\.0 +70 +PASS", run.text)
    assert "auto was not asked: fp8 has a perfect score" in run.text
    took = r"; took \d+ s: 1 start \d+ s, the arm \d+ s, the reference 0 s, kvgate \d+ s"
    assert re.search(took, run.lines[-1])


def test_no_report_gives_the_reference_a_score_that_was_not_measured(gpu, capsys):
    gpu().run()
    capsys.readouterr()
    assert main(["report", "report"]) == 0
    text = capsys.readouterr().out
    assert "Checked `fp8` on `needle`: any loss is proved to be within the margins." in text
    assert "| measure | arm | difference |" in text
    assert "| `100.0` | `no loss` | `[-4.99, open]` |" in text


@pytest.mark.parametrize("gib", [24, 80])
def test_after_a_miss_the_reference_answers_every_item_read_and_no_other(gpu, gib):
    project = gpu({"loss": 0.01, "seed": 1}, gib=gib)
    run = project.run()
    assert (run.verdicts, project.starts) == (["pass"], ["fp8", "auto"])
    assert all(row["reference"] for row in run.cell["rows"])
    assert not run.checks["effect"]["unopposed"]
    assert run.cell["reference_seconds"] > 0
    for kv in project.starts:
        assert len(asked(project, kv)) == len(set(asked(project, kv))) == run.cell["items"] > FEWEST


@pytest.mark.parametrize("gib", [24, 80])
def test_a_broken_arm_fails_on_whole_pairs_and_early(gpu, gib):
    project = gpu({"loss": 0.8}, gib=gib)
    run = project.run()
    assert (run.verdicts, project.starts) == (["fail"], ["fp8", "auto"])
    assert run.checks["effect"]["other_value"] == 1
    assert len(asked(project, "fp8")) <= FEWEST


@pytest.mark.parametrize("gib", [24, 80])
def test_two_sides_that_cannot_do_the_task_are_still_an_error(gpu, gib):
    gpu({"loss": 1}, {"loss": 1}, gib=gib).run().assert_error("below the profile's floor")


def test_in_turns_each_server_starts_once_for_all_cells(gpu):
    same = {"loss": 0.04}
    project = gpu(same, same, gib=24, needle={"lengths": [512, 640], "all_depths": "longest"})
    run = project.run()
    assert (run.verdicts, project.starts) == (["pass"] * 3, ["fp8", "auto"])
    assert len(asked(project, "auto")) == sum(cell["items"] for cell in run.cells)


def test_in_turns_several_arms_share_the_references_one_start(gpu):
    project = gpu({"loss": 0.01, "seed": 1}, gib=24)
    assert project.run("--kv=fp8,int4_kivi").verdicts == ["pass", "pass"]
    assert project.starts == ["fp8", "int4_kivi", "auto"]


def test_in_turns_a_cell_that_outlasts_its_round_goes_on(gpu):
    project = gpu({"loss": 0.01, "seed": 1}, gib=24, needle={"round": 72})
    assert (project.run().verdicts, project.starts) == (["pass"], ["fp8", "auto", "fp8"])


@pytest.mark.parametrize("gib", [24, 80])
@pytest.mark.parametrize(
    "log", ["Available KV cache memory: 5.49 GiB", ""], ids=["its bytes show", "they do not"]
)
def test_a_perfect_arm_that_ignores_its_format_is_an_error(gpu, gib, log):
    run = gpu({"capacity": 40_000, "log": log}, gib=gib).run()
    run.assert_error("the KV dtype did not take effect")


@pytest.mark.parametrize("gib", [24, 80])
@pytest.mark.parametrize("unsure", [{"arm": {"log": ""}}, {"facts": LAGUNA}])
def test_where_bytes_cannot_show_the_format_the_reference_starts_but_is_not_asked(gpu, gib, unsure):
    project = gpu(gib=gib, needle={"lengths": [512, 640]}, **unsure)
    assert (project.run().verdicts, project.starts) == (["pass"] * 2, ["fp8", "auto"])
    assert not asked(project, "auto")


@pytest.mark.parametrize(
    ("log", "stored"),
    [
        ("Available KV cache memory: 2.0 GiB\n", 26911),
        ("Initial free memory 79.1 GiB, reserved 2.0 GiB memory for KV Cache as", 26911),
        ("Explicitly set (2.0/23.5) GiB for KV cache on node 0.", 26911),
        (", tensor_parallel_size=2, Available KV cache memory: 2.0 GiB", 53822),
        (", pipeline_parallel_size=2, Available KV cache memory: 2.0 GiB", None),
        ("non-default args: {'hf_overrides': {}} Available KV cache memory: 2.0 GiB", None),
        ("", None),
    ],
)
def test_a_tokens_bytes_are_read_from_the_log(serve, log, stored):
    assert read_facts(Endpoint(serve("fp8").url, "model"), log)["bytes_per_token"] == stored


@pytest.mark.parametrize(
    ("top", "flags"),
    [({"measure_reference": True}, []), ({"full_budget": True}, []), ({}, ["--update-baselines"])],
)
def test_some_runs_always_ask_both(gpu, top, flags):
    run = gpu(needle={"items": 90}, **top).run(*flags)
    assert (run.verdicts, run.checks["effect"]["other_value"]) == (["pass"], 1)


@pytest.mark.parametrize(("loss", "verdict", "starts"), [(0, "pass", 1), (0.8, "fail", 2)])
def test_retrieval_asks_the_arm_first_too(gpu, loss, verdict, starts):
    retrieval = {"tasks": ["sweep"], "lengths": [512], "margin": 0.1, "items": 200}
    project = gpu({"loss": loss}, retrieval=retrieval)
    assert (project.run("-m", "retrieval").verdicts, len(project.starts)) == ([verdict], starts)


def test_a_subclass_still_gets_the_references_reply(gpu):
    project = gpu()
    project.pytester.makepyfile(
        test_own="""
        import pytest
        from kvgate import Needle

        class SameAsReference(Needle):
            async def ask(self, client, item, reference):
                reply = await client.complete(item.prompt, 12)
                is_same = reference is None or reference.reply == reply.text
                return item.observed(float(is_same), reply=reply.text)

        @pytest.mark.kv_gate(workload=SameAsReference)
        def test_it(kv_cell): kv_cell.measure().assert_passed()
        """
    )
    assert gpu({"loss": 1}).run("test_own.py").verdicts == ["fail"]


def test_the_plan_names_the_one_start_and_the_fewest_items(gpu, capsys):
    gpu()
    assert main(["plan"]) == 0
    text = capsys.readouterr().out
    assert re.search(r"auto \(on a miss\) +arm first +70 to 800", text)
    assert "Server starts: 1 (fp8).\nOne more start of auto may follow" in text


def test_first_prompts_are_built_during_the_start(gpu, monkeypatch):
    built = []
    item = Needle.item
    take = EarlyItems.take
    monkeypatch.setattr("kvgate.run.ahead._EARLY_STRETCH_S", 60)
    monkeypatch.setattr(Needle, "item", lambda self, n: built.append(n) or item(self, n))
    monkeypatch.setattr(EarlyItems, "take", lambda *given: built.append("due") or take(*given))
    assert gpu({"starts_after": 0.3}).run().code == 0
    assert built[built.index("due") :] == ["due"] * FEWEST


def test_several_questions_on_a_context_are_one_item(gpu):
    needle = {"questions": 8, "lengths": [1024], "all_depths": "longest"}
    project = gpu({"loss": 0.025, "seed": 1}, {"loss": 0.025, "seed": 2}, needle=needle)
    run = project.run()
    assert run.verdicts == ["pass", "pass"]
    assert all(FEWEST <= cell["items"] + 10 < 100 for cell in run.cells)
    contexts = {event["opening"] for event in project.events("request")}
    assert len(contexts) <= 1.3 * sum(cell["items"] for cell in run.cells)
    assert all(len(row["arm"]["reply"].split("|")) == 8 for row in run.cells[0]["rows"])
    assert {row["arm"]["value"] for row in run.cells[0]["rows"]} >= {1, 7 / 8}
    assert "missed the prefix cache" not in run.text


def test_several_questions_are_red_for_a_loss_and_say_when_they_cost_prefills(gpu):
    run = gpu({"loss": 0.3, "cached": 0}, needle={"questions": 4, "lengths": [1024]}).run()
    assert run.verdicts == ["fail"]
    assert "further questions missed the prefix cache" in run.text


@pytest.mark.parametrize(
    ("needle", "items"),
    [({"stakes": "usual"}, 81), ({"items": 2001}, 81), ({"margin": 0.1, "items": 128}, 35)],
)
def test_stakes_follow_the_profile(gpu, needle, items):
    assert gpu(needle=needle).run().cell["items"] == items


def test_a_perfect_arm_passes_whatever_another_arms_cell_has_shown_of_the_reference(gpu):
    project = gpu({"loss": 0.3}, {"loss": 0.3}, gib=24)
    run = project.run("--kv=fp8,int4_kivi")
    assert (run.verdicts, run.cells[1]["items"]) == (["error", "pass"], FEWEST)
    assert project.starts == ["fp8", "int4_kivi", "auto"]
