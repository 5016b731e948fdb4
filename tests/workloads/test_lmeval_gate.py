"""The real harness, on task files written here."""

import json
import re
import sys

import pytest
import yaml

from kvgate.core.wording import PROMPT_LOGPROBS

MEAN = {"aggregation": "mean", "higher_is_better": True}
MARKS = """
def pass_at_k(references, predictions):
    return {"pass@1": float(references[0] in predictions[0])}

def by_length(doc, results):
    return {"4096": -1.0} | {str(doc["max_length"]): float(doc["answer"] in results[0])}
"""
GENERATED = {
    "output_type": "generate_until",
    "doc_to_target": "answer",
    "generation_kwargs": {"until": ["\n"], "max_gen_toks": 9},
    "filter_list": [
        {"name": "raw", "filter": [{"function": "take_first"}]},
        {
            "name": "digits",
            "filter": [
                {"function": "regex", "regex_pattern": r"(\d+)"},
                {"function": "take_first"},
            ],
        },
    ],
    "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
}
CHOSEN = {
    "output_type": "multiple_choice",
    "doc_to_choice": "{{['1', answer]}}",
    "doc_to_target": 1,
    "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
}
TASKS = {
    "recall": GENERATED,
    "choose": CHOSEN,
    "at_k": GENERATED | {"metric_list": [MEAN | {"metric": "!function marks.pass_at_k"}]},
    "lengths": GENERATED
    | {"process_results": "!function marks.by_length"}
    | {"metric_list": [MEAN | {"metric": "4096"}, MEAN | {"metric": "8192"}]},
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_target": "answer"},
    "unsafe": GENERATED | {"unsafe_code": True},
    "no_data": GENERATED | {"dataset_kwargs": {"data_files": {"test": "gone.jsonl"}}},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    rows = [{"question": f"K{n} = {100 + n}\nK{n} =", "answer": str(100 + n)} for n in range(60)]
    rows = [row | {"max_length": 4096 << n % 2} for n, row in enumerate(rows)]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = {"data_files": {"test": str(folder / "rows.jsonl")}, "cache_dir": str(folder / "cache")}
    shared = {"dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
    for name, own in TASKS.items():
        task = shared | {"task": name, "doc_to_text": "question"} | own
        text = re.sub(r"'(!function .*)'", r"\1", yaml.dump(task))
        (folder / f"{name}.yaml").write_text(text)
    (folder / "marks.py").write_text(MARKS)
    return folder


@pytest.fixture
def declare(project, folder):
    def write(task, **keys):
        table = {"tasks": [task], "include_path": str(folder), "margin": 0.1}
        project.profile(needle=False, lmeval=table | keys)

    return write


def test_a_generation_task_is_built_and_graded_by_the_harness(project, declare, serve, urls):
    declare("recall", filter="digits", num_fewshot=2)
    arm = serve("fp8")
    run = project.run("-m", "lmeval", f"--kv-url={arm.url}", f"--kv-ref-url={serve().url}")
    assert (run.code, run.cell["cell"], run.cell["items"]) == (0, "lmeval-recall", 39)
    assert PROMPT_LOGPROBS not in run.text
    body = arm.requests[-1]
    assert (body["stop"], body["max_tokens"], bytes(body["prompt"]).count(b"=")) == (["\n"], 9, 6)
    asked = [row["arm"]["metrics"]["doc_id"] for row in run.cell["rows"]]
    assert asked != sorted(asked)
    assert project.run(*urls(loss=0.7)).verdicts == ["fail"]


@pytest.mark.parametrize(
    ("task", "keys", "slices"),
    [("at_k", {}, []), ("at_k", {"metric": "pass@1"}, []), ("lengths", {}, ["4096", "8192"])],
)
def test_tasks_that_score_under_another_name(project, declare, urls, task, keys, slices):
    declare(task, margin=0.4, floor=0.5, **keys)
    run = project.run(*urls())
    assert run.verdicts == ["pass"]
    assert [check["slice"] for check in run.cell["checks"] if check["slice"]] == slices


def test_a_metric_for_a_task_that_is_not_listed(project, declare):
    declare("recall", metric={"recal": "acc"})
    assert "Did you mean 'recall'" in project.run().text


def test_the_first_filter_is_the_default(project, declare, urls):
    declare("recall")
    project.run(*urls()).assert_error("floor")


def test_a_multiple_choice_task_says_what_it_may_not_read(project, declare, urls):
    declare("choose")
    run = project.run(*urls())
    assert run.verdicts == ["pass"]
    assert PROMPT_LOGPROBS in run.text
    assert "both sides gave the very same logprobs" in run.text
    assert project.run(*urls(loss=0.7)).verdicts == ["fail"]
    project.run(*urls(no_echo=True)).assert_error("sent no logprobs for the prompt")


def test_a_baseline_holds_until_the_grading_changes(project, declare):
    declare("recall", filter="digits")
    assert project.run("--update-baselines").verdicts == ["pass"]
    assert project.run().checks["regression"]["verdict"] == "pass"
    declare("recall", filter="raw")
    project.run().assert_error("grader")


@pytest.mark.parametrize(
    ("task", "keys", "fault"),
    [
        ("recall", {"filter": "digit"}, "Did you mean 'digits'"),
        ("recall", {"metric": "f1"}, "offers no 'f1'"),
        ("recall", {"include_path": "gone"}, "is no folder"),
        ("rolling", {}, "no generation or multiple-choice task"),
        ("unsafe", {}, "confirm_run_unsafe_code"),
        ("no_data", {}, "that its data can be reached"),
    ],
)
def test_a_task_that_cannot_run_starts_no_server(project, declare, task, keys, fault):
    declare(task, **keys)
    project.run().assert_error(fault)
    assert project.starts == []


def test_without_the_extra(project, declare, monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval.tasks", None)
    declare("recall")
    project.run().assert_error("`lmeval` extra")
