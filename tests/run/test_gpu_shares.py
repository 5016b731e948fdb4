"""The shares of a GPU that kvgate chooses, so that both sides fit."""

import json

import pytest

from kvgate.cli import main
from kvgate.core import Attestation, MeasurementError, Model
from kvgate.profiles.schema import Arm
from kvgate.servers.attestation import check_capacity
from kvgate.servers.device_sharing import fit_together

DRIFT = {"lengths": [256], "positions": 8, "tail": 0.5, "items": 20}
TTFT = {"lengths": [64], "threshold": 20.0, "tail": 0.3, "items": 40, "warm_length": False}


def shares(project):
    return [event["args"][-1] for event in project.events("start")]


@pytest.mark.parametrize(("gib", "share"), [(24, None), (80, "0.45")])
def test_needle_and_drift_start_each_server_once(gpu, gib, share, capsys):
    project = gpu(gib=gib, drift=DRIFT)
    assert main(["plan", "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert plan["server_starts"] == {"auto": 1, "fp8": 1}
    assert plan["lowered_shares"] == ({"auto": 0.45, "fp8": 0.45} if share else {})
    run = project.run()
    assert (run.code, sorted(project.starts)) == (0, ["auto", "fp8"]), run.text
    assert shares(project) == [share or "0.9"] * 2
    assert [event["turn"] for event in project.events("start")] == ["now" if share else None] * 2
    assert ("started with a memory share of 0.45" in run.text) == bool(share)


@pytest.mark.usefixtures("scripted_clock")
@pytest.mark.parametrize("top", [{"ttft": TTFT}, {"together": False}])
def test_a_pool_is_left_whole_for_times_or_on_request(gpu, top):
    project = gpu(**top)
    assert project.run().code == 0
    assert not any("0.45" in event["args"] for event in project.events("start"))


@pytest.mark.parametrize(("capacity", "verdict"), [(40_000, "pass"), (20_000, "error")])
@pytest.mark.parametrize("log", ["Available KV cache memory: 2.75 GiB", ""])
def test_a_halved_pool_is_not_held_against_a_baselines_whole_one(gpu, log, capacity, verdict):
    project = gpu(needle={"items": 90})
    assert project.run("--update-baselines").code == 0
    assert shares(project) == ["0.9"] * 2
    assert (project.run().code, shares(project)) == (0, ["0.9"])
    halves = {"log": log, "capacity": capacity}, {"log": log, "capacity": 20_000}
    run = gpu(*halves, needle={"items": 90}, drift=DRIFT).run()
    assert shares(project)[0] == "0.45"
    assert [cell["verdict"] for cell in run.cells if cell["gate"] == "needle"] == [verdict]


@pytest.mark.parametrize(("pool", "fits"), [("10G", True), ("30G", False)])
def test_pinned_pools_fit_by_their_size(gpu, pool, fits):
    project = gpu({"loss": 0.01, "seed": 1}, args=["--kv-cache-memory-bytes", pool])
    arm = Arm(name="a", kv="a", reference="a", args=["--kv-cache-memory-bytes", pool])
    assert fit_together([arm, arm], Model(str(project.model)), None) is fits
    assert project.run().code == 0
    assert shares(project) == ["0.31" if fits else "0.56"] * 2


TOO_SMALL = {"lacks_pool": True}
PINNED = ["--kv-cache-memory-bytes", "10G"]


@pytest.mark.parametrize("side", ["arm", "reference"])
@pytest.mark.parametrize(("loss", "verdict"), [(0.01, "pass"), (0.8, "fail")])
def test_servers_that_cannot_start_on_halves_take_turns(gpu, side, loss, verdict):
    sides = {"arm": {"loss": loss, "seed": 1}, "reference": {}}
    sides[side]["on_share"] = {"0.45": TOO_SMALL}
    project = gpu(needle={"lengths": [512, 640]}, **sides)
    run = project.run()
    assert run.verdicts == [verdict] * 2, run.text
    assert "could not start on the share of the GPU that kvgate gave it" in run.text
    assert shares(project)[-2:] == ["0.9"] * 2
    assert not any(each["pool_share"] for cell in run.cells for each in cell["servers"].values())


def test_so_do_two_that_start_at_once(gpu):
    project = gpu({"on_share": {"0.45": TOO_SMALL}}, drift=DRIFT)
    assert project.run().verdicts == ["pass"] * 3
    assert (project.starts[-2:], shares(project)[-2:]) == (["auto", "fp8"], ["0.9"] * 2)


def test_a_pinned_pool_that_lacks_memory_beside_another_takes_turns(gpu):
    cramped = {"on_share": {"0.31": TOO_SMALL}}
    project = gpu({"loss": 0.01, "seed": 1}, cramped, args=PINNED)
    assert project.run().verdicts == ["pass"]
    assert project.starts == ["fp8", "fp8", "auto"]


def test_so_do_those_of_a_plain_test(gpu):
    project = gpu(reference={"on_share": {"0.31": TOO_SMALL}}, args=PINNED)
    test = "def test_it(kv_servers): assert kv_servers.lease('fp8') and kv_servers.lease('auto')"
    project.pytester.makepyfile(test_plain=test)
    run = project.run("test_plain.py")
    assert (run.code, project.starts) == (0, ["fp8", "auto"]), run.text


def test_taking_turns_after_all_still_shows_a_format_that_is_ignored(gpu):
    ignored = {"capacity": 40_000, "loss": 0.01, "seed": 1, "on_share": {"0.45": {"log": ""}}}
    run = gpu(ignored, {"on_share": {"0.45": TOO_SMALL}}).run()
    run.assert_error("the KV dtype did not take effect")
    assert "take turns from here on" in run.text


def test_a_server_that_cannot_start_alone_either_is_an_error(gpu):
    gpu(TOO_SMALL).run().assert_error("No available")


@pytest.mark.parametrize("args", [[], PINNED], ids=["halved", "pinned"])
@pytest.mark.parametrize("top", [{}, {"measure_reference": True}], ids=["alone", "beside another"])
def test_an_arm_that_leaks_memory_gets_no_second_try(gpu, args, top):
    project = gpu({"fault": "oom", "at": 100}, needle={"lengths": [512, 640]}, args=args, **top)
    run = project.run()
    assert (run.code, run.verdicts) == (2, ["pass", "error"])
    assert "OutOfMemoryError" in run.cells[1]["error"]


def test_pools_of_different_shares_prove_no_format_by_their_size():
    sides = [Arm(name=kv, kv=kv, reference="auto") for kv in ("fp8", "auto")]
    ours = Attestation(engine="vllm", kv_capacity_tokens=90_000)
    theirs = Attestation(engine="vllm", kv_capacity_tokens=45_000, pool_share=0.45)
    with pytest.raises(MeasurementError, match="nothing shows that the KV dtype took effect"):
        check_capacity(sides[0], ours, sides[1], theirs, Model("any"))


def test_large_chunks_keep_the_whole_share(gpu):
    project = gpu(args=["--max-num-batched-tokens", "32768"])
    assert project.run().code == 0
    assert "0.45" not in project.events("start")[0]["args"]
