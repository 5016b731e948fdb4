import pytest
from hypothesis import given
from hypothesis import strategies as st
from project import REPOSITORY

from kvgate.core.results import read_results
from kvgate.core.text import one_line
from kvgate.reports import terminal

# Written by format version 1, from scripted servers. It must open in every later release.
RUN = REPOSITORY / "tests" / "data" / "results-v1.json"


def test_summary_layout(snapshot):
    run = read_results(RUN)
    assert terminal.summary(run) == snapshot
    assert terminal.last_line(run) == snapshot


def test_red_cell_layout(snapshot):
    cells = [cell for cell in read_results(RUN).cells if cell.verdict != "pass"]
    messages = []
    for cell in cells:
        with pytest.raises(pytest.fail.Exception) as failure:
            cell.model_copy(update={"waived": None}).assert_passed()
        messages.append(failure.value.msg)
    assert "\n\n".join(messages) == snapshot


@given(st.text() | st.text(":#[ \x1b\r\n"))
def test_any_text_becomes_one_inert_line(text):
    line = one_line(text)
    assert line.isprintable()
    assert "##[" not in line
    assert not line.lstrip().startswith("::")
