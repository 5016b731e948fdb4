"""The timing gates against scripted servers. Delays differ manyfold, so noise decides nothing."""

import json

import pytest
from project import scripted

TTFT = {"lengths": [100], "threshold": 2.0, "items": 20, "warmups": 1}
CHUNK = {"lengths": [200], "size": 64, "threshold": 0.05, "items": 20, "warmups": 1}
DECODE = TTFT | {"tokens": 8}
QUICK = {"prefill": 0.005, "step": 0.002}


def chunked(project, ours, theirs=(10, 20, 30, 5), **table):
    arms = {"auto": scripted(chunk_ms=theirs), "fp8": scripted(chunk_ms=ours)}
    project.profile(needle=False, server={"chunk_size": 64}, chunk=CHUNK | table, arms=arms)
    return project


def verdicts(run):
    return {check["metric"]: check["verdict"] for check in run.cell["checks"]}


def test_ttft_passes_on_unseen_interleaved_prompts_and_feeds_pytest_benchmark(project, serve):
    project.profile(needle=False, ttft=TTFT)
    arm, reference = serve("fp8", **QUICK), serve(**QUICK)
    flags = f"--kv-url={arm.url}", f"--kv-ref-url={reference.url}", "--benchmark-json=b.json"
    assert project.run(*flags).verdicts == ["pass"]
    run = project.run("--kv-resume", *flags)
    assert run.verdicts == ["pass"]
    openings = [tuple(body["prompt"][:8]) for body in arm.requests if len(body["prompt"]) == 100]
    assert len(set(openings)) == len(openings) > 2 * run.cell["items"]
    assert arm.most_active == 1
    (benchmark,) = json.loads((project.path / "b.json").read_text())["benchmarks"]
    assert benchmark["stats"]["data"] == [row["arm"]["value"] for row in run.cell["rows"]]
    assert min(benchmark["stats"]["data"]) >= QUICK["prefill"]


def test_a_slow_first_token_fails(project, urls):
    project.profile(needle=False, ttft=TTFT | {"threshold": 0.05})
    run = project.run("-m", "ttft", *urls(prefill=0.06))
    assert (run.code, run.verdicts) == (1, ["fail"])
    assert "or worse, beyond the margin of +5.0%" in run.text


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ({"fault": "warm"}, "item ttft-100/1: the server for fp8 was not cold: 16"),
        ({"fault": "no_count"}, "item ttft-100/1: the server for fp8 gave no cached_tokens"),
        ({"fault": "retokenized"}, "item ttft-100/1: the server for fp8 was sent 100 prompt"),
        ({"fault": "error_frame"}, "an error after HTTP 200: the kernel faulted"),
        ({"fault": "no_finish"}, "did not finish its reply"),
        ({"fault": "short"}, "usage.completion_tokens is 0"),
        ({"cached": 0}, "reports 0 cached tokens for a repeated prompt"),
        ({"cached": None}, "reports no count of cached tokens"),
    ],
)
def test_a_sample_that_is_not_proved_cold_and_whole_is_an_error(project, urls, script, cause):
    project.profile(needle=False, ttft=TTFT)
    project.run(*urls(at=5, **script)).assert_error(cause)


@pytest.mark.parametrize("script", [{"caching": False, "cached": None}, {"block": 1056}])
def test_the_warm_probe_follows_the_attested_cache(project, urls, script):
    project.profile(needle=False, ttft=TTFT)
    assert project.run(*urls(reference={"prefill": 0.002}, **script)).verdicts == ["pass"]


def test_servers_that_do_not_fit_start_once_and_the_verdict_says_so(project):
    run = chunked(project, (10, 20, 30, 5)).run()
    assert (verdicts(run), project.starts) == (
        {"first chunk": "pass", "growth": "pass", "chunk sum": "pass"},
        ["auto", "fp8"],
    )
    assert "the verdict holds for those two starts" in run.text
    times = {figure["name"]: (figure["value"], figure["basis"]) for figure in run.cell["figures"]}
    assert [times[f"chunk {n} of fp8"] for n in (1, 3, 4)] == [(t, "MEASURED") for t in (10, 30, 5)]


@pytest.mark.parametrize(
    ("times", "red"),
    [
        ((12, 20, 30, 5), ["first chunk"]),
        ((10, 20, 32, 5), ["growth"]),
        ((10, 200, 30, 5), ["chunk sum"]),
        ((8, 18, 28, 4), []),
    ],
)
def test_a_slower_chunk_fails_wherever_it_lies(project, times, red):
    found = verdicts(chunked(project, times).run())
    assert [metric for metric, verdict in found.items() if verdict != "pass"] == red


def test_wrong_or_impossible_chunk_records_are_errors(project):
    chunked(project, ("nan",)).run().assert_error("not all positive")
    chunked(project, (10,), size=32).run().assert_error("not chunks of 32")
    chunked(project, (None,)).run().assert_error("Set estimate = true")


def test_chunks_of_two_sizes_are_not_compared(project):
    arms = {"auto": scripted(chunk_ms=[10]), "fp8": scripted(chunk_ms=[10], chunk=40)}
    project.profile(needle=False, server={"chunk_size": 64}, chunk=CHUNK, arms=arms)
    project.run().assert_error("chunks of [40, 64] tokens")


def test_one_build_against_another_gets_no_formats_allowance(project, serve):
    arms = {"fp8": {"decode": {"threshold": 50.0, "capacity_gain": 1.9}}}
    project.profile(needle=False, decode=DECODE | {"threshold": 0.5}, arms=arms)
    new, old = serve("fp8", step=0.015, silent=True), serve("fp8", step=0.001)
    run = project.run("--kv-ref=fp8", f"--kv-url={new.url}", f"--kv-ref-url={old.url}")
    assert run.verdicts == ["fail", "pass"]


def test_timing_beside_committed_scores_starts_each_arm_once(project):
    project.run("--update-baselines")
    arms = {name: scripted(chunk_ms=[10]) for name in ("auto", "fp8")}
    project.profile(server={"chunk_size": 64}, chunk=CHUNK, arms=arms)
    assert (project.run().verdicts, project.starts) == (["pass"] * 2, ["auto", "fp8"])


def test_without_records_chunks_are_estimated(project, urls):
    project.profile(needle=False, chunk=CHUNK | {"threshold": 50.0})
    run = project.run(*urls(reference=QUICK, **QUICK))
    assert run.verdicts != ["error"]
    assert {f["basis"] for f in run.cell["figures"] if "chunk" in f["name"]} == {"ESTIMATED"}


def test_a_timing_baseline_is_keyed_by_hardware_and_catches_a_shared_slowdown(project, monkeypatch):
    assert chunked(project, (10, 20), (10, 20), absolute=True).run("--update-baselines").code == 0
    run = chunked(project, (12, 24), (12, 24), absolute=True).run()
    assert {c["name"] for c in run.cell["checks"] if c["verdict"] == "fail"} == {"absolute"}
    monkeypatch.setattr("kvgate.measure.stored.machine_name", lambda devices: "Other GPU")
    assert "fp8 has no baseline" in project.run().text


def test_four_starts_alternate_and_each_serves_every_timing_cell(project):
    arms = {name: scripted(chunk_ms=[10, 20]) for name in ("auto", "fp8")}
    table = CHUNK | {"lengths": [128, 200], "items": 8}
    project.profile(
        needle=False, server={"chunk_size": 64}, chunk=table, arms=arms, timing_starts=4
    )
    run = project.run()
    assert (run.verdicts, project.starts) == (["pass"] * 2, ["auto", "fp8"] * 4)
    served = {(event["pid"], event["length"]) for event in project.events("request")}
    assert [sum(length == n for _, length in served) for n in (128, 200)] == [8, 8]


@pytest.mark.parametrize(("simulated", "verdict"), [(10.5, "pass"), (11.5, "fail")])
def test_a_ledger_is_held_against_the_measured_chunk(project, simulated, verdict):
    time = {"total_time_ms": simulated, "component_ledger_ms": {"moe_grouped_gemm_time": 4.0}}
    batch = {"request_num_tokens": [64], "execution_time": time, "stage_id": 0, "replica_id": 0}
    lines = [json.dumps(batch | {"request_ids": [str(n)]}) + "\n" for n in range(9)]
    (project.path / "ledger.jsonl").write_text("".join(lines))
    run = chunked(project, (10, 20, 30, 5), ledgers=[{"path": "./ledger.jsonl"}]).run()
    assert (run.verdicts, run.checks["ledger"]["verdict"]) == ([verdict], verdict)
    assert run.checks["ledger"]["difference"] == pytest.approx(simulated / 10 - 1)


def test_a_missing_ledger_costs_no_server(project):
    chunked(project, (10,), ledgers=[{"path": "./absent"}]).run().assert_error("absent")
    assert project.starts == []


def test_decode_throughput_and_capacity_each_get_a_verdict(project, urls):
    table = DECODE | {"streams": 3, "capacity_gain": 1.9}
    project.profile(needle=False, decode=table)
    run = project.run(
        *urls(reference=QUICK, **QUICK),
        "-W",
        "error::pytest_benchmark.logger.PytestBenchmarkWarning",
    )
    assert (run.code, "was not used" in run.text) == (0, False)
    assert [(cell["cell"], cell["verdict"]) for cell in run.cells] == [
        ("decode-100", "pass"),
        ("decode-throughput-x3", "pass"),
        ("decode-capacity", "pass"),
    ]
    project.profile(needle=False, decode=table | {"threshold": 0.05})
    run = project.run(*urls(reference={"step": 0.001}, step=0.015, capacity=70_000))
    assert run.verdicts == ["fail"] * 3
    assert "1.75x (70,000 tokens vs 40,000 tokens), where the limit is 1.90x" in run.text


def test_the_context_cap_study_labels_every_figure(project, urls):
    (project.path / "cap.toml").write_text(
        'version = 1\nextends = "context-cap"\n[ttft]\nthreshold = 9.0\nitems = 12\nwarmups = 1'
    )
    flags = urls(reference={"shows_kv": "bfloat16"} | QUICK, shows_kv="bfloat16", **QUICK)
    run = project.run(
        "--kv-profile=cap.toml", f"--kv-model={project.model}", "--kv-lengths=99", *flags
    )
    assert run.verdicts == ["pass"]
    assert {figure["basis"] for figure in run.cell["figures"]} == {"MEASURED", "ESTIMATED"}
    assert "393,216" in run.text


def test_no_connection_to_llamacpp_is_reused_after_a_stream(project, serve):
    project.profile(needle=False, ttft=TTFT)
    arm, reference = serve("fp8", llamacpp=True, **QUICK), serve(**QUICK)
    assert project.run(f"--kv-url={arm.url}", f"--kv-ref-url={reference.url}").code == 0
    assert (arm.connections, reference.connections) == ({"close"}, {"keep-alive"})
