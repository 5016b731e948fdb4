"""The whole command, on real servers of a tiny model with a user's own cache."""

import json
import shutil
import sys

import pytest
from project import REPOSITORY
from transformers import LlamaConfig

from kvgate.cli import main

pytestmark = pytest.mark.processes
FAULT = {"kind": "two bits", "layers": [2], "tensor": "values", "phase": "decode"}
FAULT |= {"from_position": 64}


@pytest.fixture
def diagnose(project, byte_model, capsys):
    model = shutil.copytree(byte_model, project.path / "tiny")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    LlamaConfig(
        vocab_size=256, num_hidden_layers=4, initializer_range=0.2, **sizes
    ).save_pretrained(model)

    def run(*flags, fault=None, max_kl=10.0):
        env = {"PYTHONPATH": str(REPOSITORY / "benchmarks"), "OMP_NUM_THREADS": "1"}
        server = {"engine": "embedded", "args": ["--random-weights"], "env": env}
        mine = {"kv": "planted_cache:planted", "env": {"FAULT": json.dumps(fault or {})}}
        drift = {"lengths": [256], "positions": 16, "far_positions": 0, "max_kl": max_kl}
        drift |= {"tail": 0.5, "items": 8}
        profile = {"model": str(model), "together": True, "drift": drift, "arms": {"mine": mine}}
        project.profile(server | {"executable": [sys.executable, "-m", "kvgate"]}, **profile)
        code = main(["diagnose", "--kv=mine", *flags])
        stored = json.loads((project.path / ".kvgate" / "diagnosis.json").read_text())
        return code, stored, capsys.readouterr().out

    return run


def test_a_mild_fault_is_placed_against_a_good_build(project, diagnose):
    code, found, text = diagnose("--kv-ref=int4_kivi", fault=FAULT)
    assert (code, {key: found[key] for key in [*FAULT][1:]} | {"kind": "two bits"}) == (1, FAULT)
    assert "It begins at position 64, which begins a block of 32." in text
    page = (project.path / ".kvgate" / "diagnosis.html").read_text()
    assert (page.count("<svg"), "Error by position in layer 2" in page) == (4, True)


def test_a_healthy_cache_that_is_too_lossy_gets_a_remedy_and_no_blame(diagnose):
    code, found, text = diagnose("--trim", max_kl=0.02)
    assert (code, found["layers"], found["remedy"]["finished"]) == (1, [], True), text
    assert "No layer stands out." in text
    assert found["remedy"]["capacity_tokens"] < found["remedy"]["capacity_tokens_before"]
    assert "Without any one of them it does not pass" in found["findings"][-2]["evidence"]
