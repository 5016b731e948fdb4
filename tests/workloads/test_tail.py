"""A bad minority: in simulation, and in the gates against scripted servers."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvgate import Model, Observation, Row, Terms, TimingSettings, Ttft
from kvgate.stats.verdict import worst
from kvgate.workloads.judges.times import Spikes
from kvgate.workloads.timing.ttft import TtftSettings

TTFT = {"lengths": [64], "threshold": 0.05, "warmups": 1, "tail": 0.1}
DRIFT = {"lengths": [64], "positions": 8, "top": 12, "far_positions": 0, "tail": 0.25}
FORCED = {"forces": "embedded"}


def row(ours, theirs):
    arm, other = (
        Observation(id="s", prompt="", value=t, metrics={"TTFT": t}) for t in (ours, theirs)
    )
    return Row(arm=arm, reference=other)


def judged(ours, theirs, tail=0.1):
    settings = TtftSettings(lengths=[64], threshold=0.15, tail=tail, items=len(ours))
    judge = Ttft(settings, Model("none"), 64).judge(Terms("auto", 0, 0.05, 0.05, True))
    for pair in zip(ours, theirs, strict=True):
        judge.add(row(*pair))
        if judge.settled:
            break
    return {check.name: check for check in judge.conclude()}


def times(rng, items, spikes):
    factors = np.where(rng.random(items) < spikes, rng.uniform(3, 10, items), 1)
    return factors * np.exp(rng.normal(0, 0.05, items))


def pass_rate(runs, items, tail, ours, theirs):
    rng = np.random.default_rng(0)
    found = [judged(times(rng, items, ours), times(rng, items, theirs), tail) for _ in range(runs)]
    return np.mean([worst(c.verdict for c in checks.values()) == "pass" for checks in found])


@pytest.mark.parametrize(("tail", "items"), [(0.1, 120), (0.25, 60)])
def test_a_share_of_slow_requests_at_the_tail_seldom_passes(tail, items):
    assert pass_rate(150, items, tail, tail, 0) <= 0.05


def test_a_machine_whose_spikes_hit_both_sides_stays_green():
    assert pass_rate(60, 60, 0.25, 0.05, 0.05) >= 0.95


@pytest.mark.parametrize(
    ("tail", "bad", "needed"), [(0.1, 0, 39), (0.1, 1, 65), (0.25, 0, 15), (0.25, 1, 24)]
)
def test_how_many_items_prove_the_tail(tail, bad, needed):
    found = judged([9] * bad + [1] * 99, [1] * (99 + bad), tail)["tail"]
    assert (found.verdict, found.items, found.difference) == ("pass", needed, bad / needed)
    assert found.lower <= found.difference < found.upper < tail


@given(st.floats(0.01, 1), st.lists(st.booleans(), max_size=40))
def test_a_quicker_arm_earns_no_excuses(usual, spikes):
    is_badly_hit = Spikes({"TTFT": "s"}, 0.05)
    assert [is_badly_hit(row(9 if spike else usual, 1)) for spike in spikes] == spikes


def test_the_default_budget_outlasts_a_few_bad_items():
    items = TimingSettings.model_fields["items"].default
    assert judged([9] * 3 + [1] * (items - 3), [1] * items)["tail"].verdict == "pass"


@pytest.mark.usefixtures("scripted_clock")
def test_spikes_are_red_though_the_median_holds(project, urls):
    project.profile(needle=False, ttft=TTFT)
    run = project.run(*urls(spike_every=3))
    assert (run.checks["effect"]["verdict"], run.checks["tail"]["verdict"]) == ("pass", "fail")
    assert (run.code, "tail against auto, badly hit: 3" in run.text) == (1, True)
    healthy = project.run(*urls())
    assert (healthy.verdicts, healthy.cell["items"]) == (["pass"], 39)
    assert "[0.0%, 9.9%]" in healthy.text


@pytest.mark.usefixtures("scripted_clock")
def test_a_budget_that_is_too_small_leaves_an_alarm_in_version_1_and_is_refused_in_2(project, urls):
    project.profile(needle=False, ttft=TTFT | {"items": 30})
    run = project.run(*urls())
    assert (run.verdicts, "the tail is unproved" in run.text) == (["pass"], True)
    assert project.run(*urls(spike_every=2)).verdicts == ["fail"]
    project.profile(version=2, needle=False, ttft=TTFT | {"items": 30})
    assert "It needs at least 39: raise ttft.items" in project.run(*urls()).text


def test_drift_on_some_documents_is_red_though_none_is_ruined(project, urls):
    project.profile(needle=False, drift=DRIFT | {"max_kl": 0.03, "items": 60})
    run = project.run(*urls(FORCED, drift=0.1, hit_share=0.3, hit_drift=0.62, **FORCED))
    assert (run.code, run.checks["effect"]["verdict"]) == (1, "pass")
    assert run.checks["tail"]["verdict"] != "pass"
    assert "outlier" not in run.checks


def test_a_document_within_the_budget_is_badly_hit_if_it_was_far_better(project, urls):
    project.profile(needle=False, drift=DRIFT | {"max_kl": 0.1, "items": 40})
    assert project.run("--update-baselines", *urls(FORCED, drift=0.05, **FORCED)).code == 0
    run = project.run(*urls(FORCED, drift=0.05, hit_share=0.3, hit_drift=0.45, **FORCED))
    assert [name for name, check in run.checks.items() if check["verdict"] != "pass"] == ["tail"]
