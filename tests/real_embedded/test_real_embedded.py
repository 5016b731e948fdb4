"""Gates on the embedded engine and a real model."""

import shutil

import pytest
from project import REPOSITORY

PROFILE = """
version = 1
extends = "cpu"
name = "cpu"
needle = { lengths = [512] }
drift = { lengths = [128], positions = 8, noise_documents = 1 }
arms.int4_kivi.needle = { margin = 0.5 }
arms.mine = { kv = "my_cache:MyCache", env = { PYTHONPATH = "./" } }
arms.broken = { kv = "faulty_caches:ScaledByChunk", env = { PYTHONPATH = "./" } }
"""


def run(project, *flags):
    (project.path / "real.toml").write_text(PROFILE)
    shutil.copy(REPOSITORY / "examples" / "my_cache.py", project.path)
    return project.run("--kv-profile=real.toml", *flags)


@pytest.mark.embedded
def test_two_bits_fail_against_the_committed_baselines_and_four_do_not(project):
    shutil.copytree(REPOSITORY / "baselines" / "cpu", project.path / "baselines" / "cpu")
    found = run(project, "-m", "needle", "--kv=int4_kivi,int2_kivi")
    assert found.verdicts == ["pass", "fail"]
    assert [check["name"] for check in found.cells[0]["checks"]] == ["effect", "regression"]
    assert found.cells[0]["servers"]["int4_kivi"]["bytes_per_token"] == 7200


def test_a_users_own_cache_is_gated_on_the_decode_path_and_in_process(project, monkeypatch):
    # Other tests run beside this one, and threads that wait for each other would crawl.
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    found = run(project, "-k", "drift or append", "--kv=mine")
    verdicts = {cell["cell"]: cell["verdict"] for cell in found.cells}
    assert verdicts == {"cache-append": "pass", "drift-128": "pass"}, found.text
    assert "method: forced decoding" in found.text


@pytest.mark.embedded
def test_a_broken_cache_class_makes_the_cache_gate_red(project):
    shutil.copy(REPOSITORY / "tests" / "embedded" / "faulty_caches.py", project.path)
    found = run(project, "-k", "append", "--kv=broken")
    assert (found.code, found.verdicts) == (1, ["fail"]), found.text
    assert "the same states one by one into faulty_caches:ScaledByChunk: logits" in found.text
