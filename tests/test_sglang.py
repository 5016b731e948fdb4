"""The SGLang adapter, on a scripted server. No test runs SGLang itself."""

import sys

import pytest
from project import REPOSITORY, scripted

SERVER = {
    "engine": "sglang",
    "executable": [sys.executable, str(REPOSITORY / "tests/support/scripted_sglang.py")],
}


def test_it_is_attested_and_asked_nothing_before_its_warm_up_ends(project):
    project.profile(server=SERVER | {"backend": "fa3"}, arms={"fp8_e4m3": scripted(warm_up=0.5)})
    run = project.run("--kv=fp8_e4m3")
    assert run.verdicts == ["pass"], run.text
    found = run.cell["servers"]["fp8_e4m3"]
    facts = [found[key] for key in ("model", "kv_dtype", "backend", "kv_capacity_tokens")]
    assert facts == ["bytes", "fp8_e4m3", "FA3", 80_000]
    events = (project.path / "events.jsonl").read_text().splitlines()
    assert '"ready"' in next(line for line in events if "fp8_e4m3" in line)


@pytest.mark.parametrize(
    ("arm", "pool", "runs"),
    [("auto", "float8_e4m3fn", "fp8_e4m3"), ("fp8_e4m3", "bfloat16", "auto")],
)
def test_the_pool_outranks_the_flag(project, arm, pool, runs):
    project.profile(server=SERVER, arms={arm: scripted(pool_dtype=pool)})
    project.run("--kv=fp8_e4m3").assert_error(f"asks for {arm}, but its server runs {runs}")


def test_a_format_that_it_lacks_gets_a_suggestion(project):
    project.profile(server=SERVER)
    project.run("--kv=fp8_e4m").assert_error("no KV format 'fp8_e4m'. Did you mean 'fp8_e4m3'?")
