"""Small slices, and cells in which no loss could show."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvgate import MeasurementError, Observation, Row, Terms
from kvgate.workloads.judges.scores import ScoreJudge

TERMS = Terms("auto", 0, 0.05, 0.01, True)


def row(part, ours, theirs):
    sides = [Observation(id="", prompt="", value=value, slice=part) for value in (ours, theirs)]
    return Row(arm=sides[0], reference=sides[1])


def judged(rows, margin=0.1, floor=0.5):
    judge = ScoreJudge(TERMS, margin, floor, ["large", "small"])
    for each in rows:
        judge.add(each)
        if judge.settled:
            break
    return judge


@given(st.integers(5, 30), st.integers(0, 1000))
def test_a_small_slice_that_is_lost_whole_blocks_a_pass(size, seed):
    rows = [row("small", 0, 1)] * size + [row("large", 1, 1)] * 400
    random.Random(seed).shuffle(rows)
    assert any(check.is_red for check in judged(rows).conclude())


def test_one_lost_item_in_it_does_not():
    rows = [row("small", 0, 1), *[row("small", 1, 1)] * 4, *[row("large", 1, 1)] * 400]
    assert not any(check.is_red for check in judged(rows).conclude())


def small_items_read(first, small):
    """Return how many of the small slice's items a PASS waits for, once the rest is settled."""
    judge = judged([first, *[row("large", 1, 1)] * 100])
    for count, each in enumerate(small, start=1):
        assert judge.items_to_go >= 1
        judge.add(each)
        if judge.settled:
            return count
    return None


@pytest.mark.parametrize(
    ("first", "small", "items"),
    [
        pytest.param((1, 1), [(1, 1)], 5, id="nothing is lost"),
        pytest.param((1, 1), [(0, 0), (1, 1)], 10, id="both sides miss every other item"),
        pytest.param((1, 1), [(0, 0)] * 3 + [(1, 1)], 12, id="both sides miss most"),
        pytest.param((0, 1), [(1, 1)], 12, id="another slice has lost an item"),
        pytest.param((1, 1), [(1, 1)] * 4 + [(0.9, 1)], 12, id="it has lost a little"),
    ],
)
def test_a_slice_is_waited_for_in_full_unless_the_cell_has_lost_nothing(first, small, items):
    rows = [row("small", *scores) for scores in small * 30]
    assert small_items_read(row("large", *first), rows) == items


@given(st.lists(st.sampled_from([0, 0.5, 1]), min_size=12, max_size=12))
def test_a_wait_ends_early_only_if_losing_its_other_items_would_raise_no_alarm(scores):
    equal = [row("small", score, score) for score in scores]
    read = small_items_read(row("large", 1, 1), equal)
    judge = ScoreJudge(TERMS, 0.1, 0.5, ["large", "small"])
    for each in [row("large", 1, 1)] * 100 + equal[:read] + [row("small", 0, 1)] * (12 - read):
        judge.add(each)
    assert not any(check.is_red for check in judge.conclude())


def test_a_slice_that_the_reference_cannot_do_is_not_measured():
    rows = [row("small", 0, 0)] * 10 + [row("large", 1, 1)] * 100
    judge = judged(rows[::-1])
    assert [check.slice for check in judge.conclude()] == [None, "large"]
    assert "small, since the reference scores 0% there" in judge.not_measured(rows)[0]


def test_a_cell_whose_reference_is_within_the_margin_of_nothing_is_an_error():
    rows = [row("large", 0, number % 4 == 0) for number in range(200)]
    with pytest.raises(MeasurementError, match="no loss could show"):
        judged(rows, margin=0.5, floor=0.1).conclude()
