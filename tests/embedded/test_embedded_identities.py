"""Each identity holds on a tiny random model, on both backends, and a planted fault trips it."""

import copy
import dataclasses
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tomli_w
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from kvgate.core.errors import InputError, MeasurementError
from kvgate.embedded import identities
from kvgate.embedded.identities import STEPS, Study, archive, open_study
from kvgate.embedded.identities.checks import same_logits
from kvgate.embedded.identities.memo import MEMO
from kvgate.embedded.identities.result import StepResult


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tiny_config):
    folder = tmp_path_factory.mktemp("tiny-reader")
    splitter = pre_tokenizers.Whitespace()
    words = sorted({word for word, _ in splitter.pre_tokenize_str(" ".join(vars(MEMO).values()))})
    words += [f"spare{index}" for index in range(256 - len(words))]
    tokenizer = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, words[-1]))
    tokenizer.pre_tokenizer = splitter
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=words[-1]
    ).save_pretrained(folder)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(tiny_config).save_pretrained(folder)
    return str(folder)


@pytest.fixture(autouse=True)
def _modules(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")


def tiny_study(backend, folder, **options):
    """A random model cannot read, so the right answer is whatever it says with the whole memo."""
    if backend == "mlx":
        pytest.importorskip("mlx_lm")
    study = open_study(backend, folder, device="cpu", **options)
    said = study.subject.reference.text.split()
    study.subject.memo = dataclasses.replace(MEMO, answer=" ".join(said[:3]))
    return study


@pytest.fixture(scope="module", params=["transformers", "mlx"])
def healthy(request, folder):
    return tiny_study(request.param, folder)


@pytest.fixture
def study(healthy):
    """One that has prefilled only the reference, and whose backend a test may break."""
    fresh = Study(copy.copy(healthy.subject.backend), healthy.subject.memo)
    fresh.subject.reference = healthy.subject.reference
    return fresh


@pytest.mark.parametrize("step", STEPS)
def test_each_identity_holds_alone(study, step):
    result = study.run(step)
    assert result.problems == []
    assert len(result.figures) > 1


@pytest.mark.parametrize(
    "options",
    [
        {"kv": "int4_kivi", "dtype": "bfloat16"},
        {"kv": "random_eviction", "dtype": "float16"},
        {"kv": "my_cache:MyCache"},
    ],
    ids=lambda options: options["kv"],
)
def test_the_identities_hold_for_other_caches(folder, options):
    study = tiny_study("transformers", folder, **options)
    results = {step: study.run(step) for step in STEPS}
    assert [problem for result in results.values() for problem in result.problems] == []
    assert "plain cache" in results["evict"].notes[-1]


def test_a_block_from_before_a_prefill_is_no_part_of_its_memory(folder):
    backend = tiny_study("transformers", folder).subject.backend
    older, in_use = backend.allocate(lambda: [torch.ones(768)])
    assert in_use == 3072
    _, in_use = backend.allocate(lambda: older.clear() or torch.ones(100))
    assert in_use == 400


def test_a_broken_identity_is_a_red_gate(project, folder, monkeypatch):
    def reading(backend, model, device, **options):
        return tiny_study(backend, model, **options)

    monkeypatch.setattr("kvgate.workloads.identities.open_study", reading)
    arm = {"kv": "faulty_caches:ScaledByChunk", "env": {"PYTHONPATH": str(Path(__file__).parent)}}
    server = {"engine": "embedded"}
    profile = {"version": 2, "model": folder, "server": server, "arms": {"mine": arm}}
    (project.path / "kvgate.toml").write_text(tomli_w.dumps(profile | {"cache": {"device": "cpu"}}))
    run = project.run("-k", "append", "--kv=auto,mine")
    assert (run.code, run.verdicts) == (1, ["pass", "fail"]), run.text
    assert "FAIL: cache-append on mine" in run.text


def noisy(feed, subject):
    noise = np.random.default_rng(0)
    return lambda *args: feed(*args) + noise.normal(0, 0.01, 256).astype(np.float32)


def shared(fork, subject):
    return lambda cache: cache


def overweight(held_bytes, subject):
    return lambda cache: held_bytes(cache) * 21 // 20


def flipped(restore, subject):
    return lambda payload, tokens: restore(payload[:-2] + b"\0\0", tokens)


def drops_one(select, subject):
    return lambda cache, positions: select(cache, positions[:-1])


def neighbours(select, subject):
    return lambda cache, positions: select(cache, [max(0, at - 1) for at in positions])


def ignores_the_choice(select, subject):
    return lambda cache, positions: select(cache, range(subject.tokens))


def decodes_twice(feed, subject):
    return lambda cache, tokens, at: feed(cache, tokens * 2 if len(tokens) == 1 else tokens, at)


def always_8_bits(quantize, subject):
    return lambda cache, bits: quantize(cache, 8)


def remembers(new_cache, subject):
    """Every cache starts with the memo in it, as a recycled block would."""
    feed = subject.backend.feed
    subject.backend.feed = lambda cache, tokens, at: feed(cache, tokens, at + subject.tokens)
    return lambda own: subject.backend.fork(subject.plain)


@pytest.mark.parametrize(
    ("step", "method", "fault", "problem"),
    [
        ("reference", "feed", noisy, "float32 tolerance is"),
        ("prefix", "fork", shared, "second use"),
        ("prefix", "held_bytes", overweight, "the formula gives"),
        ("serialize", "restore", flipped, "bit for bit"),
        ("keep-all", "select", drops_one, "all kept: logits differ"),
        ("append", "feed", decodes_twice, "one by one: logits differ"),
        ("quantize", "quantize", always_8_bits, "must rise"),
        ("quantize", "quantize", always_8_bits, "the formula gives"),
        ("evict", "select", neighbours, "the keys of layer 0 differ"),
        ("evict", "select", ignores_the_choice, "still answered"),
        ("no-document", "new_cache", remembers, "still answered"),
        ("memory", "held_bytes", overweight, "in use"),
    ],
)
def test_a_planted_fault_trips_its_identity(study, step, method, fault, problem):
    subject = study.subject
    assert subject.plain is not None
    setattr(subject.backend, method, fault(getattr(subject.backend, method), subject))
    assert problem in " ".join(study.run(step).problems)


def test_renumbering_after_eviction_trips_evict(study):
    backend = study.subject.backend
    feed = backend.feed

    def renumbered(cache, tokens, position):
        if position:
            position = backend.states(cache)[0].shape[1]
        for layer in cache if backend.name == "mlx" else ():
            layer.offset = position
        return feed(cache, tokens, position)

    backend.feed = renumbered
    assert "the question's positions" in " ".join(study.run("evict").problems)


def test_a_loader_that_checks_nothing_trips_serialize(study, monkeypatch):
    monkeypatch.setattr(archive, "load", lambda *_: study.subject.backend.dump(study.subject.own))
    assert len(study.run("serialize").problems) == 2


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("Noisy", "reference"),
        ("Secretive", "serialize"),
        ("ScaledByChunk", "append"),
        ("Hoarding", "memory"),
    ],
)
def test_a_fault_in_the_arms_own_cache_is_caught(folder, name, step):
    study = tiny_study("transformers", folder, kv=f"faulty_caches:{name}")
    assert f"faulty_caches:{name}" in study.run(step).problems[0]


def test_other_weights_have_another_fingerprint(folder):
    backend = open_study("transformers", folder).subject.backend
    before = backend.fingerprint()
    backend._model.module.model.norm.weight.data[3] += 1
    assert backend.fingerprint() != before


def test_nan_logits_never_pass():
    result, logits = StepResult(), np.array([np.nan, 1], np.float32)
    same_logits(result, "route", logits, logits, "float32")
    assert result.problems == ["route: the logits are not finite."]


def test_what_cannot_be_measured_names_the_fix(folder, monkeypatch):
    study = open_study("transformers", folder)
    with pytest.raises(MeasurementError, match="stronger"):
        study.run("memory")
    with pytest.raises(InputError, match="Did you mean 'keep-all'"):
        study.run("keep_all")
    with pytest.raises(InputError, match="--kv=auto"):
        open_study("mlx", folder, kv="fp8")
    monkeypatch.setattr(identities, "find_spec", lambda name: None)
    with pytest.raises(MeasurementError, match=r"kvgate\[mlx\]"):
        open_study("mlx", folder)


def test_the_step_names_need_no_framework():
    heavy = {"torch", "mlx", "transformers", "zstandard"}
    code = f"import sys, kvgate.embedded.identities; assert not {heavy} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
