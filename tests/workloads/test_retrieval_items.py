import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvgate.workloads.retrieval import TASKS, Retrieval, RetrievalSettings, grade_retrieval


def cell(model, task, length=1000, count=4):
    settings = RetrievalSettings(lengths=[length], margin=0.1, items=50, count=count)
    return Retrieval(settings, model, task, length)


@given(st.sampled_from(list(TASKS)), st.integers(2, 8), st.integers(0, 999))
def test_each_answer_is_in_the_prompt_once(smol, task, count, index):
    item = cell(smol, task, count=count).item(index)
    assert 872 < len(item.prompt) <= 1000
    assert {smol.decode(item.prompt).count(answer) for answer in item.answer.split()} == {1}


@given(st.integers(0, 999))
def test_a_chain_of_variables_leads_to_the_answer(smol, index):
    item = cell(smol, "variables").item(index)
    text, names = smol.decode(item.prompt), {}
    exec(text, names)
    assert str(eval(text.rpartition("# ")[2].removesuffix("=="), names)) == item.answer


@given(st.lists(st.integers(10**6, 10**7).map(str), min_size=3, max_size=6, unique=True))
def test_grades(values):
    answers = values[1:]
    assert grade_retrieval(", ".join(answers), answers, ordered=True) == 1
    assert grade_retrieval(", ".join(answers[::-1]), answers, ordered=False) == 1
    assert grade_retrieval(", ".join(answers[::-1]), answers, ordered=True) < 1
    assert grade_retrieval(", ".join(values), answers, ordered=False) < 1
    assert grade_retrieval(f"{answers[0]} " * 9, answers, ordered=False) == 1 / len(answers)


def test_prompts(smol, snapshot):
    texts = {task: smol.decode(cell(smol, task, 512, 2).item(0).prompt) for task in TASKS}
    assert {
        task: [line for line in text.splitlines() if line and not line.startswith(("def", " "))]
        for task, text in texts.items()
    } == snapshot


@pytest.mark.parametrize(("script", "verdict"), [({}, "pass"), ({"blind_beyond": 0.3}, "fail")])
def test_a_verdict_for_each_task(project, urls, script, verdict):
    table = {"tasks": ["multikey", "sweep"], "lengths": [900], "margin": 0.1, "items": 80}
    project.profile(retrieval=table)
    assert project.run("-m", "retrieval", *urls(**script)).verdicts == [verdict] * 2
