"""Each planted fault shows under its own condition, and nowhere else."""

import math
import os
import signal

import pytest

from kvgate.core.errors import InputError, MeasurementError
from kvgate.embedded.faults import FAULTS, plant
from kvgate.embedded.generation import Job


@pytest.fixture
def pair(make_engine):
    def make(fault, kv="int4_kivi", **settings):
        healthy, broken = make_engine(kv, **settings), make_engine(kv, **settings)
        plant(fault, broken)
        return healthy, broken

    return make


def run(engine, prompt, steps=3, **fields):
    job = Job(prompt, steps, forced=[7] * steps, logprobs=0, **fields)
    done = list(engine.generate(job))
    job.aborted.set()  # as the route does
    return done


def differs(engines, prompt, **fields):
    healthy, broken = ([s.logprobs[7] for s in run(each, prompt, **fields)] for each in engines)
    return not all(map(lambda a, b: math.isclose(a, b, abs_tol=1e-5), healthy, broken))


@pytest.mark.parametrize(
    ("fault", "spared", "hit"),
    [
        ("long-context", 300, 400),
        ("partial-group", 192, 200),
        ("decode-flush", 200, 191),
        ("key-error", 100, 200),
        ("unused-format", 100, 200),
        ("full-block", 191, 192),
    ],
)
def test_a_fault_that_depends_on_the_length(pair, prompt, fault, spared, hit):
    engines = pair(fault, prefix_cache=False)
    assert not differs(engines, prompt(spared))
    assert differs(engines, prompt(hit))


@pytest.mark.parametrize(
    ("fault", "says"), [("unused-format", "int4_kivi"), ("ignored-flag", "auto")]
)
def test_a_format_that_does_nothing(pair, make_engine, prompt, fault, says):
    broken = pair(fault)[1]
    assert broken.info()["kv_dtype"] == says
    assert not differs([make_engine("auto"), broken], prompt(300))


def test_chunk_offset_spares_whole_prompts_cold_or_warm(pair, prompt):
    engines = pair("chunk-offset")
    assert not differs(engines, prompt(200))
    assert not differs(engines, prompt(200))
    assert differs(engines, prompt(200, seed=1), chunk=64)


def test_no_hits_costs_only_the_hit(pair, prompt):
    hits = [
        [run(engine, prompt(100))[-1].ending.cached_tokens for _ in range(2)]
        for engine in pair("no-hits")
    ]
    assert hits == [[0, 96], [0, 0]]


def test_prefix_collision_needs_a_shared_opening(pair, prompt):
    engines = pair("prefix-collision")
    assert not differs(engines, prompt(200))
    assert not differs(engines, prompt(200, seed=1))
    assert differs(engines, prompt(40) + prompt(160, seed=2))


def test_mixed_batch_needs_a_warm_request_and_company(pair, prompt):
    engines = pair("mixed-batch")
    for _ in range(2):
        assert not differs(engines, prompt(200))
    for seed, is_warm in ((1, False), (0, True)):
        engines[1].generate(Job(prompt(50), 1))
        assert differs(engines, prompt(200, seed)) is is_warm


def test_recycled_blocks_wait_for_the_pool_to_wrap(pair, prompt):
    engines = pair("recycled-blocks", kv="auto", pool_mib=1)
    assert engines[0].info()["kv_capacity_tokens"] == 1024
    assert not differs(engines, prompt(1000))
    with pytest.raises(MeasurementError, match="not finite"):
        run(engines[1], prompt(100, seed=1))


def test_early_death_comes_short_of_the_context(pair, prompt, monkeypatch):
    kills = []
    monkeypatch.setattr(os, "kill", lambda *arguments: kills.append(arguments))
    broken = pair("early-death", max_context=400)[1]
    run(broken, prompt(290))
    assert kills == []
    run(broken, prompt(301), steps=1)
    assert kills == [(os.getpid(), signal.SIGKILL)]


@pytest.mark.parametrize(
    ("fault", "slowed"), [("slow-40", [True, True]), ("slow-decode", [False, True])]
)
def test_which_passes_are_slowed(pair, prompt, monkeypatch, fault, slowed):
    broken, sleeps = pair(fault)[1], []
    monkeypatch.setattr("kvgate.embedded.faults.slow.time.sleep", sleeps.append)
    run(broken, prompt(50), steps=2)
    assert [seconds > 0 for seconds in sleeps] == slowed


def test_slow_gaps_stalls_one_step_in_16(pair, prompt, monkeypatch):
    broken, sleeps = pair("slow-gaps")[1], []
    monkeypatch.setattr("kvgate.embedded.faults.slow.time.sleep", sleeps.append)
    run(broken, prompt(50), steps=33)
    assert len(sleeps) == 2


def test_first_batch_spares_every_later_one(pair, prompt):
    engines = pair("first-batch", prefix_cache=False)
    assert [differs(engines, prompt(200)) for _ in range(2)] == [True, False]


def test_faults_that_only_some_prompts_meet(pair, prompt, monkeypatch):
    engines = pair("some-prompts", prefix_cache=False)
    prompts = [[*prompt(199), last] for last in range(10, 15)]
    assert sum(differs(engines, each) for each in prompts) == 1

    broken, sleeps = pair("spikes", prefix_cache=False)[1], []
    monkeypatch.setattr("kvgate.embedded.faults.slow.time.sleep", sleeps.append)
    for each in prompts[:4]:
        run(broken, each)
    assert len(sleeps) == 1


def test_a_fault_that_begins_late_in_a_reply(pair, prompt):
    engines = pair("late-decode", prefix_cache=False)
    assert not differs(engines, prompt(200), steps=97)
    assert differs(engines, prompt(200), steps=99)


def test_late_garbage(pair, prompt):
    engines = pair("late-garbage", prefix_cache=False)
    assert not differs(engines, prompt(40), steps=73)
    assert differs(engines, prompt(40), steps=74)


def test_half_loop(pair):
    _, broken = engines = pair("half-loop", prefix_cache=False)
    assert not differs(engines, [4, 5], steps=40)
    tokens = [step.token for step in broken.generate(Job([4, 6], 60, ignore_eos=True))]
    assert tokens[36:] == tokens[24:-12]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_takes_hold_or_says_why_not(make_engine, prompt, fault):
    engine = make_engine("window")
    if fault.startswith(("slow", "spikes", "ignored", "chunk", "early", "late-garbage", "half")):
        plant(fault, engine)
        assert len(run(engine, prompt(64))) == 3
    else:
        with pytest.raises(InputError, match=r"Use --kv|with a tokenizer"):
            plant(fault, engine)
