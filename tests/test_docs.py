"""The examples in the docs run, and their links lead somewhere."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest
from doc_examples import write_examples
from project import REPOSITORY

from kvgate.cli import main, parse
from kvgate.profiles.loading import load_profile

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)


def commands(page):
    """Every command line in a block, and each inline one that has no placeholder."""
    text = "\n".join(blocks(page, "(?:sh|console)"))
    lines = re.findall(r"^(?:\$ )?(?:\w+=\S+ )?([a-z].*)", text, re.M)
    inline = re.findall(r"`((?:pytest -|kvgate \w+ |make |python )[^`]+)`", page.read_text())
    lines += [line for line in inline if not re.search(r"=(ARM|FILE)\b|>>", line)]
    return [shlex.split(line, comments=True) for line in lines]


@pytest.fixture
def readers_folder(pytester, monkeypatch):
    """A repository after `kvgate init`, with the files that the examples name."""
    main(["init", "--profile", "cpu"])
    monkeypatch.setenv("KVGATE_GGUF", "model.gguf")
    for name in ("fixtures", "examples/my_cache.py"):
        (pytester.path / name.rpartition("/")[2]).symlink_to(REPOSITORY / name)
    write_examples(pytester.path)
    return pytester


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda p: p.name)
def test_commands(page, readers_folder, byte_model, capsys):
    """Those that need no server are run. A gate run is collected, which checks all its flags."""
    own = [text for text in blocks(page, "toml") if "[arms." in text]
    if own and page.name in ("adopting.md", "custom-cache.md"):
        (readers_folder.path / "kvgate.toml").write_text(own[0])
    for program, *words in commands(page):
        if program == "pytest":
            result = readers_folder.runpytest_inprocess(*words, "--collect-only", "-q")
            assert result.ret == 0, (words, result.outlines, result.errlines)
        elif program == "kvgate" and words[0] in ("serve", "selftest", "doctor"):
            assert "--help" in words or parse(words).run
        elif program == "kvgate":
            globbed = [
                str(each)
                for word in words
                for each in (Path().glob(word) if word.endswith("/") else [word])
            ]
            model = [f"--kv-model={byte_model}"] * (words[0] == "plan")  # and so no download
            assert main([*globbed, *model]) in (0, 1), (words, capsys.readouterr().err)
        elif program == "make":
            subprocess.run(["make", "-n", *words], cwd=REPOSITORY, check=True, capture_output=True)
        elif program == "python":
            assert (REPOSITORY / words[0]).is_file()
        else:
            assert program in ("curl", "pip", "git", "export")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_profiles(page, tmp_path):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
    for text in blocks(page, "toml"):
        (tmp_path / "example.toml").write_text(text)
        assert load_profile(tmp_path / "example.toml").gates


def test_the_example_gate_passes_and_fails(project, urls):
    gate, statistics = blocks(REPOSITORY / "docs" / "development.md", "python")
    exec(statistics)
    project.pytester.makepyfile(test_own=gate)
    project.profile(custom={"recall": {"items": 50, "margin": 0.1}})
    assert project.run("test_own.py", *urls()).verdicts == ["pass"]
    assert project.run("test_own.py", *urls(loss=1)).verdicts == ["fail"]
    project.profile(custom={"recal": {"items": 50, "margin": 0.1}})
    assert "no [custom.recall] table. Did you mean 'recal'?" in project.run().text
