"""The SGLang adapter, on a scripted server. No test runs SGLang itself."""

import sys
import threading

import pytest
from project import REPOSITORY, scripted
from scripted_sglang import Sglang

from kvgate.core.errors import MeasurementError
from kvgate.core.model import Model
from kvgate.profiles.schema import Arm
from kvgate.servers.url import UrlServer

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


def test_auto_is_not_believed_without_the_pools_line(project):
    project.profile(server=SERVER, arms={"auto": scripted(pool_dtype="")})
    project.run("--kv=fp8_e4m3").assert_error("nothing proves that it took effect")


def test_a_url_that_serves_another_model_under_the_wanted_name_is_refused():
    with Sglang({}, name="Wanted/Model", model="Other/Model") as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        arm = Arm(name="auto", kv="auto", reference="auto")
        with pytest.raises(MeasurementError, match="runs Other/Model, not Wanted/Model"):
            UrlServer(arm, server.url, Model("Wanted/Model"))
        server.shutdown()
