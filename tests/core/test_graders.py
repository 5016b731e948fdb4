import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvgate.core import InputError, MeasurementError
from kvgate.core.graders import GRADERS, grader_named


def call(name="add", **arguments):
    return json.dumps({"name": name, "arguments": arguments})


def openai_shaped(**arguments):
    function = {"name": "add", "arguments": json.dumps(arguments)}
    return json.dumps([{"id": "1", "type": "function", "function": function}])


@pytest.mark.parametrize(
    ("grader", "reply", "answer", "score"),
    [
        ("exact", " Paris\n", "Paris", 1),
        ("exact", "paris", "Paris", 0),
        ("EXACT", "Paris, France", "Paris", 0),
        ("contains", "It is NEW\nyork.", "New York", 1),
        ("contains", "It is 123.", "12", 0),
        ("contains", "12.5, -12, 0.12, 1,12 or 12/5", "12", 0),
        ("contains", "From 3-12.", "12", 1),
        ("contains", "It is a guess: C", "A", 0),
        ("number", "0.00001", "1e-05", 1),
        ("number", "1200", "1,200", 1),
        ("number", "2", "6/3 = 2", 1),
        ("contains", "I do not know", "no", 0),
        ("contains", "首都是北京。", "北京", 1),
        ("number", "2 + 3 gives $1,234.50.", "#### 1234.5", 1),
        ("number", "It is 18, not 19", "18", 0),
        ("number", "It fell to -4", "4", 0),
        ("number", "It fell to \N{MINUS SIGN}4", "-4", 1),
        ("number", "pages 3-4", "4", 1),
        ("number", "about .5", "0.5", 1),
        ("number", "no idea", "0", 0),
        ("regex", "Answer: (B)", r"Answer: \(?B", 1),
        ("regex", "Answer: (C)", r"Answer: \(?B", 0),
        ("tool_call", f"<tool_call>{call(b=2, a=1.0)}</tool_call>", call(a=1, b=2), 1),
        ("tool_call", openai_shaped(a=1), call(a=1), 1),
        ("tool_call", call(a=2) + call(a=1), f"[{call(a=1)}, {call(a=2)}]", 1),
        ("tool_call", call(a=1) * 2, call(a=1), 0),
        ("tool_call", call(a=1)[:-1], call(a=1), 0),
        ("tool_call", call(a=True), call(a=1), 0),
        ("tool_call", call(a="1"), call(a=1), 0),
        ("tool_call", call("sub", a=1), call(a=1), 0),
    ],
)
def test_scores(grader, reply, answer, score):
    assert grader_named(grader)(reply, [answer]) == score


def test_any_accepted_answer_will_do():
    assert grader_named("exact")("b", ["a", "b"]) == 1


@pytest.mark.parametrize(
    ("grader", "answer", "fault"),
    [
        ("number", "many", "holds no number"),
        *(("number", text, "not one number") for text in ("3/4", "3,5", "1 200", "1.200,5", "(7)")),
        ("regex", "(", "no regular expression"),
        ("regex", "yes|", "matches any reply"),
        ("tool_call", "add(1)", "holds no call"),
    ],
)
def test_an_answer_that_cannot_be_used_is_refused(grader, answer, fault):
    with pytest.raises(ValueError, match=fault):
        grader_named(grader)("", [answer])


@given(st.sampled_from(sorted(GRADERS)), st.text('{}[]":,.-$ 019aenm\\\n') | st.text())
def test_any_reply_gets_a_score(grader, reply):
    answer = "secret 7" if grader == "regex" else call(a=7654321)
    assert grader_named(grader)(reply, [answer]) == 0


@given(st.integers(-(10**12), 10**12), st.sampled_from(["{}", "{:,}", "{}.", "{}.00", "{:,} eggs"]))
def test_a_number_is_read_however_it_is_written(number, form):
    grade = grader_named("number")
    reply = "3 boxes make " + form.format(number)
    assert (grade(reply, [str(number)]), grade(reply, [str(number + 1)])) == (1, 0)


@pytest.mark.parametrize(
    ("body", "fault"),
    [("1 / 0", "raised ZeroDivisionError"), ("2", "returned 2"), ("float('nan')", "returned nan")],
)
def test_a_fault_of_a_users_grader_is_never_a_score(tmp_path, body, fault):
    module = f"test_grader_{len(body)}"
    (tmp_path / f"{module}.py").write_text(f"def grade(reply, answer): return {body}")
    with pytest.raises(MeasurementError, match=fault):
        grader_named(f"{module}:grade", str(tmp_path))("a", ["a"])


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("exakt", "Did you mean 'exact'"),
        ("no_such:f", "cannot be imported"),
        ("os:sep", "no function"),
    ],
)
def test_a_wrong_name(name, fault):
    with pytest.raises(InputError, match=fault):
        grader_named(name)
