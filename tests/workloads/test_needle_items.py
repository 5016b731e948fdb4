import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvgate.workloads.needle import Needle, NeedleSettings, grade_needle


def needle(model, length=512, **settings):
    settings = {"lengths": [length], "margin": 0.1, "items": 50} | settings
    return Needle(NeedleSettings(**settings), model, length)


@given(st.integers(256, 9000), st.integers(0, 10_000), st.floats(0, 1))
def test_an_item_holds_its_needle_once_at_its_depth(smol, length, index, depth):
    item = needle(smol, length, depths=[depth]).item(index)
    assert length - 128 < len(item.prompt) <= length
    before, after = smol.decode(item.prompt).split(item.answer)
    assert abs(len(smol.encode(before)) - depth * len(item.prompt)) < 75
    assert after.endswith(before.split("\n")[-1].rstrip())


@given(st.integers(0, 500))
def test_an_item_is_the_same_whatever_the_budget(smol, index):
    assert needle(smol, items=40).item(index) == needle(smol, items=4000).item(index)


def test_lengths_end_on_every_place_in_a_group(smol):
    assert len({len(needle(smol).item(index).prompt) % 32 for index in range(128)}) >= 31


def test_joined_pieces_are_the_tokenizers_own_encoding(smol):
    for index in range(20):
        prompt = needle(smol, 2000).item(index).prompt
        assert smol.encode(smol.decode(prompt)) == prompt


def test_prompt(smol, snapshot):
    item = needle(smol, 256).item(0)
    assert smol.decode(item.prompt) == snapshot
    assert needle(smol, 32_000).identity() == snapshot


def test_grades(snapshot):
    replies = [" 1234567", "1,234,567.", "1_234_567 # x", "'1234567'", "1234567, 89", "1234567.0"]
    replies += ["12345678", "01234567", "123456", "-1234567", "1234567.5", "7 1234567", ""]
    assert {reply: grade_needle(reply, "1234567") for reply in replies} == snapshot


@given(st.integers(10**6, 10**7 - 1), st.sampled_from("0123456789"))
def test_only_the_whole_integer_scores(value, digit):
    answer = str(value)
    assert grade_needle(f" {value:,}\n", answer) == grade_needle(f"{value:_}", answer) == 1
    for wrong in (answer + digit, digit + answer, answer[:-1]):
        assert grade_needle(wrong, answer) == 0


@pytest.mark.parametrize("reply", ["1" * 100_000, "1," * 100_000, "1." + "0" * 100_000], ids=len)
def test_a_huge_reply_is_graded(reply):
    assert grade_needle(reply, "1234567") == 0
