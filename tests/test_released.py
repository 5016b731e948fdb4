"""A project made with the first release runs unchanged, with all that it has stored."""

import json
import os
import shutil

import pytest
from project import REPOSITORY, SCRIPTED

from kvgate.cli import main
from kvgate.core import read_results
from kvgate.servers.launched import _ENGINE_VARIABLE

RELEASED = REPOSITORY / "tests" / "data" / "released"


@pytest.fixture
def released(project, byte_model, monkeypatch):
    shutil.copytree(RELEASED, project.path, dirs_exist_ok=True)
    shutil.copytree(byte_model, project.path / "bytes")
    # A journal and a timing baseline serve only the machine and environment that made them.
    monkeypatch.setattr("kvgate.core.hardware.cpu_name", lambda: "scripted")
    monkeypatch.setattr("kvgate.core.hardware.gpu_name", lambda devices: None)
    for name in filter(_ENGINE_VARIABLE.match, list(os.environ)):
        monkeypatch.delenv(name)
    monkeypatch.setenv("SCRIPTED_PYTHON", SCRIPTED[0])
    monkeypatch.setenv("SCRIPTED_VLLM", SCRIPTED[1])
    monkeypatch.setenv("EVENTS", str(project.path / "events.jsonl"))
    return project


def outcomes(cells):
    """Two alarms are new. The tail's has timing and drift read their whole budget."""
    return [
        (
            cell["cell"],
            cell["verdict"],
            [
                (check["name"], check["margin"])
                for check in cell["checks"]
                if check["name"] not in ("tail", "uptime")
            ],
            cell["gate"] in ("ttft", "drift") or cell["items"],
            sorted(cell["servers"]),
        )
        for cell in cells
    ]


def test_it_gives_the_verdicts_and_item_counts_that_it_gave(released):
    before = json.loads((RELEASED / "report" / "results.json").read_text())["cells"]
    run = released.run()
    assert (run.code, released.starts) == (0, ["auto", "fp8"]), run.text
    assert outcomes(run.cells) == outcomes(before)
    assert run.text.count("the tail is unproved") == 2


def test_its_journal_is_resumed(released):
    run = released.run("--kv-resume", "-k", "needle or recall or live or drift")
    assert run.verdicts == ["pass"] * 4
    for cell in run.cells:
        assert any(note.startswith("resumed: ") for note in cell["notes"]), cell["notes"]


def test_its_gates_still_go_red(released, monkeypatch):
    monkeypatch.setenv("SCRIPT", json.dumps({"loss": 1}))
    assert released.run("-k", "needle or recall").verdicts == ["fail", "fail"]


def test_its_results_open_whole(tmp_path):
    path = RELEASED / "report" / "results.json"
    stored = json.loads(path.read_text())
    assert read_results(path).model_dump(mode="json", exclude_unset=True) == stored
    assert main(["report", str(path), f"--html={tmp_path / 'page.html'}"]) == 0
