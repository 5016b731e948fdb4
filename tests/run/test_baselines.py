import json
import os
import signal
import subprocess
import sys

import pytest
from project import REPOSITORY, scripted, wait_for

from kvgate.run.baselines import read_baseline, render_baseline
from kvgate.run.flags import Flags
from kvgate.run.planning import plan_cell
from kvgate.run.selection import Selection
from kvgate.run.turns import choose_turns
from kvgate.workloads import WORKLOADS


@pytest.fixture
def recorded(project):
    run = project.run("--update-baselines")
    assert (run.code, run.cell["items"]) == (0, 60)
    assert "none -> mean 1 over 60 items" in run.text
    return project


def test_committed_scores_serve_for_the_reference(recorded):
    run = recorded.run()
    assert {name: check["verdict"] for name, check in run.checks.items()} == {
        "effect": "pass",
        "regression": "pass",
    }
    assert recorded.starts == ["fp8"]
    assert recorded.run("--kv-ref=auto").verdicts == ["pass"]
    assert recorded.starts == ["fp8", "auto"]


def test_a_regression_is_red_though_the_reference_lost_as_much(recorded):
    lossy = scripted(loss=0.6, version="0.0.2")
    recorded.profile(needle={"floor": 0.1}, arms={"auto": lossy, "fp8": lossy})
    run = recorded.run("--kv-ref=auto")
    assert (run.verdicts, run.checks["regression"]["verdict"]) == (["fail"], "fail")
    assert run.checks["effect"]["difference"] == 0
    assert "version 0.0.1 -> 0.0.2" in run.text


def test_the_reference_arm_is_held_against_its_own_baseline(recorded):
    recorded.profile(arms={"auto": scripted(loss=0.8)})
    run = recorded.run("--kv=auto")
    assert (run.verdicts, list(run.checks), recorded.starts) == (["fail"], ["regression"], ["auto"])
    recorded.run("--kv=auto", "--update-baselines").assert_error("below the profile's floor")


def test_the_reference_is_measured_beyond_its_baseline(recorded):
    recorded.baseline("fp8").unlink()
    recorded.profile(needle={"margin": 0.05, "items": 100})
    run = recorded.run()
    assert (run.verdicts, run.cell["items"]) == (["pass"], 70)
    assert sum(event["kv"] == "auto" for event in recorded.events("request")) == 40


def test_an_update_does_not_record_an_arm_beyond_its_margin(recorded):
    before = recorded.baseline_files()
    recorded.profile(arms={"fp8": scripted(loss=0.4)})
    run = recorded.run("--update-baselines")
    assert (run.code, recorded.baseline_files()) == (1, before)
    assert "widen that margin in [arms.fp8.needle]" in run.text
    recorded.profile(arms={"fp8": scripted(loss=0.4) | {"needle": {"margin": 0.7}}})
    run = recorded.run("--kv-update-baselines")
    assert run.code == 0
    assert "mean 1 over 60 items -> mean 0." in run.text
    changed = [path for path, data in recorded.baseline_files().items() if data != before[path]]
    assert changed == [recorded.baseline("fp8")]


def test_an_update_touches_only_cells_that_finished(project):
    project.profile(needle={"lengths": [512, 600]}, arms={"fp8": scripted(fault="http500", at=70)})
    assert project.run("--update-baselines").verdicts == ["pass", "error"]
    assert {path.name for path in project.baseline_files()} == {"needle-512.json"}


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[: len(text) // 2], "truncated or damaged"),
        (lambda text: "", "truncated or damaged"),
        (lambda text: text.replace(' "date"', '<<<<<<< HEAD\n "date"'), "merge-conflict marks"),
        (lambda text: text.replace('512/7"', '512/8"'), "59 distinct ids"),
        (lambda text: text.replace('512/7"', '512/77"'), "lacks the item needle-512/7"),
        (lambda text: text.replace('"value": 1.0', '"value": NaN', 1), "items.0.value"),
        (lambda text: text.replace('"prompts": "', '"prompts": "0'), "other 'prompts'"),
        (lambda text: text.replace('"tokenizer": "', '"tokenizer": "0'), "other 'tokenizer'"),
        (lambda text: text.replace('"version": 1', '"version": 99'), "Upgrade kvgate"),
    ],
)
def test_a_bad_baseline_is_an_error_before_any_server_starts(recorded, damage, cause):
    for arm in ("auto", "fp8"):
        path = recorded.baseline(arm)
        whole = path.read_text()
        path.write_text(damage(whole))
        recorded.run().assert_error(str(path), cause)
        assert recorded.starts == []
        path.write_text(whole)


def test_a_baseline_of_other_prompts_or_sampling_is_stale_until_updated(recorded):
    recorded.profile(server={"extra_body": {"top_k": 1}})
    recorded.run().assert_error("other 'sampling'")
    recorded.profile(needle={"seed": 1})
    recorded.run().assert_error("other 'prompts'", "--update-baselines")
    assert recorded.run("--update-baselines").code == recorded.run().code == 0


def test_one_changed_prompt_is_found(recorded):
    data = json.loads(recorded.baseline("fp8").read_text())
    data["items"][20]["prompt"] = "0"
    recorded.baseline("fp8").write_text(json.dumps(data))
    recorded.run().assert_error("item needle-512/20 differs")


def test_a_baseline_saved_on_windows_reads_the_same(recorded):
    path = recorded.baseline("fp8")
    clean = path.read_text()
    path.write_bytes(b"\xef\xbb\xbf" + clean.replace("\n", "\r\n\r\n").encode())
    assert render_baseline(read_baseline(path)) == clean
    assert str(recorded.path.parent) not in clean


def test_a_profile_can_require_baselines(project):
    project.profile(require_baselines=True, measure_reference=True)
    project.run().assert_error("requires a baseline")
    assert project.run("--update-baselines").code == project.run().code == 0
    assert project.starts == ["auto", "fp8"]


def test_a_kill_while_measuring_leaves_the_old_files(recorded):
    before = recorded.baseline_files()
    recorded.profile(arms={"fp8": scripted(delay=0.2)})
    (recorded.path / "events.jsonl").unlink()
    with recorded.spawn("--update-baselines") as process:
        assert wait_for(lambda: len(recorded.events("request")) > 8)
        process.kill()
    assert recorded.baseline_files() == before


def test_a_kill_while_writing_leaves_the_old_file(tmp_path):
    (path := tmp_path / "cell.json").write_text("old")
    code = (
        "import os, pathlib, sys; from kvgate.core.files import write_atomically;"
        "os.fsync = lambda _: os.kill(os.getpid(), 9);"
        "write_atomically(pathlib.Path(sys.argv[1]), 'new')"
    )
    assert (
        subprocess.run([sys.executable, "-c", code, os.fspath(path)]).returncode == -signal.SIGKILL
    )
    assert path.read_text() == "old"


def test_an_update_rewrites_selected_snapshots_and_deletes_none(pytester):
    source = "def test_a(snapshot): assert {!r} == snapshot\n"
    pytester.makepyfile(test_s=source.format("old") + "def test_b(snapshot): assert 7 == snapshot")
    pytester.runpytest_subprocess("--snapshot-update")
    pytester.makepyfile(test_s=source.format("new"))
    assert pytester.runpytest_subprocess("--update-baselines").ret == 0
    stored = (pytester.path / "__snapshots__" / "test_s.ambr").read_text()
    assert "'new'" in stored
    assert "test_b" in stored


@pytest.mark.parametrize("profile", ["cpu", "vllm-cpu"])
def test_the_committed_baselines_are_current(profile):
    selection = Selection(Flags(profile=profile, kv="int4_kivi"), REPOSITORY, REPOSITORY)
    for cell in selection.cells(WORKLOADS["needle"]):
        plan = plan_cell(selection, cell, choose_turns(selection, cell), 1)
        assert plan.reference_baseline.count == plan.own_baseline.count == cell.workload.budget
        for index, seen in enumerate(plan.own_baseline.items):
            assert seen.prompt == cell.workload.item(index).digest


def test_a_version_1_baseline_opens_whole():
    path = REPOSITORY / "tests" / "data" / "baseline-v1.json"
    assert render_baseline(read_baseline(path)) == path.read_text()


def test_no_key_host_or_path_reaches_a_baseline(project):
    env = {"REMOTE": "redis://bob:hunter22@cache.example:6379", "HF_HOME": "/home/alice", "K": "1"}
    arm = {"env": env, "args": ["--store=/home/alice/x"], "extra_body": {"api_key": "hunter22"}}
    project.profile(arms={"fp8": arm})
    assert project.run("--update-baselines").code == 0
    text = project.baseline("fp8").read_text()
    assert '"K=1"' in text
    assert not any(word in text for word in ("hunter22", "cache.example", "alice"))
