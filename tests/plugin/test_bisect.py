"""`--kv-bisect`: only a proved loss may blame a commit."""

import subprocess
import sys

import pytest
from project import scripted


def spawned(project, *flags):
    with project.spawn("--kv-bisect", *flags) as process:
        process.communicate()
    return process.returncode


@pytest.mark.parametrize(
    ("script", "flags", "expected"),
    [
        ({}, [], 0),
        ({"loss": 1}, [], 1),
        ({"loss": 1}, ["-x"], 1),
        ({"loss": 0.1}, [], 125),
        ({"fault": "no_finish", "at": 2}, [], 125),
        ({}, ["-m", "drift"], 125),
        ({}, ["--kv-profile=missing"], 125),
        ({}, ["--update-baselines"], 125),
        ({}, ["--collect-only"], 125),
    ],
)
def test_exit_codes(project, urls, script, flags, expected):
    assert project.run("--kv-bisect", *urls(**script), *flags).code == expected


def test_a_build_that_does_not_start_is_skipped(project):
    project.profile(arms={"fp8": scripted(exit=1)})
    assert project.run("--kv-bisect").code == 125


def test_a_mistyped_flag_blames_no_commit(project):
    assert spawned(project, "--no-such-flag") == 125


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("conftest", "import gone"),
        ("conftest", "raise SystemExit(1)"),
        ("test_x", "import gone"),
        ("test_x", "def test_x(): assert 0"),
    ],
)
def test_what_is_no_gate_blames_no_commit(project, urls, name, text):
    project.pytester.makepyfile(**{name: text})
    assert spawned(project, *urls()) == 125


@pytest.mark.processes
def test_git_bisect_run_names_the_bad_commit(project):
    def git(*words):
        command = ["git", "-c", "user.name=kvgate", "-c", "user.email=", *words]
        return subprocess.check_output(command, cwd=project.path, text=True).strip()

    git("init", "-q")
    commits = []
    for script in ({}, {"exit": 1}, {"seed": 1}, {"loss": 1}, {"loss": 1, "seed": 1}):
        project.profile(needle={"margin": 0.3}, arms={"fp8": scripted(**script)})
        git("add", "kvgate.toml")
        git("commit", "-qm", "change")
        commits.append(git("rev-parse", "HEAD"))
    git("bisect", "start", commits[-1], commits[0])
    said = git("bisect", "run", sys.executable, "-m", "pytest", "-m", "needle", "--kv-bisect")
    assert f"{commits[3]} is the first bad commit" in said
