import pytest
from project import scripted

TABLE = {"length": 300, "margin": 0.2, "items": 60, "burst": 3, "small_chunk": 64}
HEALTHY = {"context": 3000, "capacity": 30_000, "pool": 30_000}


def run_probes(project, *probes, **script):
    table = TABLE | ({"probes": list(probes)} if probes else {})
    project.profile(needle=False, integrity=table, arms={"fp8": scripted(**HEALTHY | script)})
    return project.run("-m", "integrity")


def test_a_healthy_server_passes_every_probe_and_needs_no_reference(project):
    run = run_probes(project)
    assert (run.code, run.verdicts) == (0, ["pass"] * 7)
    assert project.starts == ["fp8"] * 2
    assert max(event["length"] for event in project.events("request")) == 2989


@pytest.mark.parametrize(
    ("probe", "script", "red"),
    [
        ("warm", {"breaks": "warm"}, ("effect", None)),
        ("warm", {"cached": 0}, ("hit", None)),
        ("boundaries", {"breaks": "boundary"}, ("effect", "kB")),
        ("bursts", {"breaks": "burst", "delay": 0.01}, ("effect", None)),
        ("isolation", {"breaks": "leak"}, ("leak", None)),
        ("isolation", {"breaks": "warm"}, ("effect", None)),
        ("bursts", {"breaks": "cold", "delay": 0.01}, ("effect", None)),
        ("wrap", {"breaks": "wrap"}, ("effect", None)),
        ("long", {"breaks": "long"}, ("effect", None)),
        ("chunks", {"breaks": "chunk"}, ("effect", None)),
    ],
)
def test_each_probe_catches_its_fault(project, probe, script, red):
    run = run_probes(project, probe, **script)
    assert run.verdicts == ["fail"]
    assert red in [(c["name"], c["slice"]) for c in run.cell["checks"] if c["verdict"] == "fail"]


def test_a_leak_is_red_on_the_first_item_that_shows_it(project):
    run = run_probes(project, "isolation", breaks="leak")
    assert (run.cell["items"], list(run.checks)) == (1, ["leak"])


@pytest.mark.parametrize(
    ("probe", "script", "cause"),
    [
        ("isolation", {"loss": 1}, "below the profile's floor"),
        ("warm", {"cached": None}, "no hit can be proved"),
        ("wrap", {"pool": 10**7}, "its pool has not wrapped"),
        ("warm", {"caching": False}, "has prefix caching off"),
        ("long", {"fault": "kill", "at": 1}, "was killed by SIGKILL"),
    ],
)
def test_a_probe_that_proved_nothing_is_an_error(project, probe, script, cause):
    run_probes(project, probe, **script).assert_error(cause)


def test_a_flag_that_pins_the_chunk_size_is_refused(project):
    arms = {"fp8": {"args": ["--max-num-batched-tokens", "8192"]}}
    project.profile(needle=False, integrity=TABLE | {"probes": ["chunks"]}, arms=arms)
    project.run().assert_error("Use chunk_size")


def test_a_url_cannot_change_its_chunks_and_the_run_says_so(project, serve):
    project.profile(needle=False, integrity=TABLE | {"probes": ["warm", "chunks"]})
    run = project.run(f"--kv-url={serve('fp8').url}")
    assert run.verdicts == ["pass"]
    assert "not run: integrity-chunks" in run.text


def test_boundaries_still_go_red_on_a_server_with_no_pages(project, serve):
    project.profile(needle=False, integrity=TABLE | {"probes": ["boundaries"]})
    assert project.run(
        f"--kv-url={serve('fp8', block=1, tile=128, breaks='boundary').url}"
    ).verdicts == ["fail"]
