"""kvgate as a user gets it: installed into an empty environment, and run in another repository."""

import os
import shlex
import subprocess
import sys

import pytest
from project import REPOSITORY

pytestmark = pytest.mark.install


class Elsewhere:
    def __init__(self, folder):
        self.bin, self.path = folder / "env" / "bin", folder / "repository"
        self.path.mkdir()
        subprocess.run([sys.executable, "-m", "venv", folder / "env"], check=True)

    def run(self, program, *words, code=0):
        env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        done = subprocess.run(
            [self.bin / program, *words], cwd=self.path, env=env, capture_output=True, text=True
        )
        assert done.returncode == code, done.stdout + done.stderr
        return done.stdout + done.stderr

    def install(self, source, extras="", *more):
        """Install it in place of any earlier one, into a repository that has no gates yet."""
        self.run("pip", "uninstall", "-y", "kvgate")
        self.run("pip", "install", f"kvgate{extras} @ {source}", *more)
        self.path = self.path.with_name(f"{self.path.name}+")
        self.path.mkdir()


@pytest.fixture(scope="module")
def elsewhere(tmp_path_factory):
    return Elsewhere(tmp_path_factory.mktemp("elsewhere"))


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    wheels = tmp_path_factory.mktemp("wheels")
    build = [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", wheels, REPOSITORY]
    subprocess.run(build, check=True)
    git = REPOSITORY.as_uri().replace("file://", "git+file://localhost")  # older pips need a host
    return {"wheel": next(wheels.glob("*.whl")).as_uri(), "git": git}


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_without_extras_it_gates_running_servers(elsewhere, sources, source, serve, byte_model):
    elsewhere.install(sources[source])
    assert "No module named 'torch'" in elsewhere.run("python", "-c", "import torch", code=1)

    elsewhere.run("kvgate", "init", "--profile", "cpu", "--workflows")
    assert "`embedded` extra" in elsewhere.run("kvgate", "doctor", "-m", "needle", code=2)
    assert "`embedded` extra" in elsewhere.run("kvgate", "selftest", code=2)
    gate = "pytest", "-m", "needle", "--kv=auto", f"--kv-model={byte_model}", "--kv-report=report"
    reference = f"--kv-ref-url={serve().url}"
    assert "3 passed" in elsewhere.run(*gate, f"--kv-url={serve().url}", reference)
    assert "3 failed" in elsewhere.run(*gate, f"--kv-url={serve(loss=1).url}", reference, code=1)
    elsewhere.run("kvgate", "report", "report", "--html", "report.html", code=1)
    assert "needle-1024" in (elsewhere.path / "report.html").read_text()


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_with_the_embedded_extra_the_merge_gate_passes(elsewhere, sources, source):
    elsewhere.install(sources[source], "[embedded]", "torch==2.13.0")
    printed = elsewhere.run("kvgate", "init", "--profile", "cpu").splitlines()
    command = shlex.split(next(line for line in printed if line.startswith("  pytest")))
    output = elsewhere.run(*command)
    print(output)
    assert output.splitlines()[-1].startswith("kvgate: PASS")
