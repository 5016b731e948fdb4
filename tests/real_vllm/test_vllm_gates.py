"""Every gate on real vLLM, in few runs, since each start of it takes most of a minute."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from project import REPOSITORY

from kvgate.cli import main

pytestmark = pytest.mark.vllm

# These tests are about the measuring path, so any valid timing verdict will do.
TIMING = {"threshold": 3.0, "items": 6, "warmups": 1, "tail": 0.5}
GATES = ["needle", "mrcr", "drift", "ttft", "chunk", "decode", "load"]


def test_real_vllm(real_vllm):
    overridden = {"kv": "fp8", "args": ["--kv-cache-dtype", "auto"]}
    scores = {"margin": 0.3, "round": 16}
    project = real_vllm(
        needle=scores | {"lengths": [384], "all_depths": False},
        mrcr=scores,
        drift={"lengths": [256], "positions": 16, "far_positions": 0, "round": 8, "tail": 0.5},
        generation=False,
        integrity=False,
        traffic=False,
        ttft=TIMING,
        chunk=TIMING | {"lengths": [512]},
        decode=TIMING | {"lengths": [128], "tokens": 8},
        arms={"ignored": overridden},
    )
    run = project.run("--kv=fp8,ignored,int3_fork")
    cells = {(cell["arm"], cell["cell"]): cell for cell in run.cells}

    fp8 = {name: cell["verdict"] for (arm, name), cell in cells.items() if arm == "fp8"}
    assert "error" not in fp8.values(), run.text
    assert {name.partition("-")[0] for name in fp8} == set(GATES)
    assert fp8["needle-384"] == fp8["mrcr-generated-448"] == fp8["decode-capacity"] == "pass"
    arm, reference = (cells["fp8", "needle-384"]["servers"][name] for name in ("fp8", "auto"))
    assert (arm["kv_dtype"], reference["kv_dtype"], arm["backend"]) == ("fp8", "auto", "CPU_ATTN")
    assert arm["kv_capacity_tokens"] == 4 * reference["kv_capacity_tokens"]
    assert (arm["source"], arm["commit"]) == ("installed package", None)

    chunks = {figure["name"]: figure for figure in cells["fp8", "chunk-512"]["figures"]}
    assert chunks["chunk 2 of fp8"]["basis"] == "MEASURED"

    drift = [figure["value"] for figure in cells["fp8", "drift-256"]["figures"]]
    mean_kl, noise_floor = drift[0], drift[-2]
    assert mean_kl > max(10 * noise_floor, 1e-5)

    assert "did not take effect" in cells["ignored", "needle-384"]["error"]
    assert "needs a fork" in cells["int3_fork", "needle-384"]["error"]
    assert "fp8_e5m2" in cells["int3_fork", "needle-384"]["error"]


def test_the_plugins_format_is_gated_and_named(real_vllm):
    project = real_vllm(
        needle={"margin": 0.4, "floor": 0.5, "round": 10, "lengths": [384]},
        drift={"lengths": [256], "positions": 16, "far_positions": 0, "round": 6, "tail": 0.5},
    )
    run = project.run("-m", "needle or drift", "--kv=int4_kivi")
    assert run.verdicts == ["pass"] * 3, run.text
    arm, reference = (run.cells[0]["servers"][name] for name in ("int4_kivi", "auto"))
    assert arm["kv_capacity_tokens"] >= 3 * reference["kv_capacity_tokens"]
    assert "KV dtype int4_kivi (from the plugin vllm-kivi" in run.text
    assert "method: forced decoding by a logits processor" in run.text


def test_installing_kvgate_changed_none_of_vllms_packages():
    environment = Path(os.environ["KVGATE_TEST_VLLM"]).parents[1]
    before = (environment / "engine-packages.txt").read_text().splitlines()
    freeze = [environment / "bin/python", "-m", "pip", "freeze", "--all"]
    after = subprocess.check_output(freeze, text=True).splitlines()
    assert (environment / "bin/kvgate").is_file()
    assert set(before) <= set(after)


@pytest.mark.parametrize("arm", ["auto", "fp8"])
def test_integrity(real_vllm, arm):
    small_pool = {"args": ["--enforce-eager", "--num-gpu-blocks-override", "48"]}
    table = {"margin": 0.5, "floor": 0.3, "items": 15, "round": 8}
    project = real_vllm(server=small_pool | {"max_context": 1024}, integrity=table)
    run = project.run("-m", "integrity", f"--kv={arm}")
    assert run.verdicts == ["pass"] * 10, run.text


TWO_BITS = """
        if ".17." in layer.layer_name:
            low, high = value.amin(-1, keepdim=True), value.amax(-1, keepdim=True)
            step = (high - low).clamp(min=1e-6) / 3
            value = ((value - low) / step).round() * step + low
        cache.write(key, value)
"""


def test_diagnose_finds_a_fault_in_one_layer_of_the_plugin(real_vllm, tmp_path):
    copy = shutil.copytree(REPOSITORY / "fixtures/vllm-kivi/vllm_kivi", tmp_path / "vllm_kivi")
    backend = copy / "integration" / "backend.py"
    backend.write_text(backend.read_text().replace("\n        cache.write(key, value)\n", TWO_BITS))
    drift = {"lengths": [224], "positions": 32, "far_positions": 0}
    project = real_vllm(drift=drift, arms={"int4_kivi": {"env": {"PYTHONPATH": str(tmp_path)}}})
    assert main(["diagnose", "--kv=int4_kivi"]) == 1
    found = json.loads((project.path / ".kvgate" / "diagnosis.json").read_text())
    answers = [found[key] for key in ("layers", "tensor", "phase", "from_position")]
    assert answers == [[17], "values", "both", 0]
