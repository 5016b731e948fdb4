import json
import signal
import socket
import subprocess
import sys

import openai
import pytest

from kvgate.cli import main
from kvgate.commands import serve
from kvgate.embedded.generation import Job

pytestmark = pytest.mark.processes

SERVE = [sys.executable, "-m", "kvgate", "serve"]


def test_a_process_serves_the_same_random_weights_and_stops_on_sigterm(
    make_engine, tiny_dir, prompt
):
    expected = make_engine("fp8").generate(Job(prompt(50), 8, ignore_eos=True))
    flags = ["--kv=fp8", "--port=0", "--device=cpu", "--random-weights", "--model", tiny_dir]
    with subprocess.Popen([*SERVE, *flags], stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().split()[-1]
            assert url.startswith("http://127.0.0.1:")
            with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
                body = {"model": tiny_dir, "prompt": prompt(50), "ignore_eos": True}
                reply = client.post("/completions", cast_to=str, body={**body, "max_tokens": 8})
            process.send_signal(signal.SIGTERM)
            assert process.wait(5) == 0
        finally:
            process.kill()
    assert json.loads(reply)["choices"][0]["text"] == "".join(step.text for step in expected)


def test_a_port_in_use_is_refused():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = ["--kv=auto", f"--port={taken.getsockname()[1]}"]
        done = subprocess.run([*SERVE, *flags], capture_output=True, text=True, timeout=30)
    assert done.returncode == 2
    assert "Choose another --port" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("flags", "fix"),
    [
        (["--kv=int4kivi", "--port=0"], "Did you mean 'int4_kivi'?"),
        (["--kv=auto", "--port=70000"], "from 0 to 65535"),
        (["--kv=auto", "--port=0"], "kvgate[embedded]"),
    ],
)
def test_bad_flags_and_missing_packages_name_the_fix(monkeypatch, capsys, flags, fix):
    monkeypatch.setattr(serve, "find_spec", lambda name: None)
    assert main(["serve", *flags]) == 2
    assert fix in capsys.readouterr().err


def test_format_names_and_flags_need_no_heavy_import():
    heavy = {"torch", "transformers", "aiohttp"}
    code = f"import sys, kvgate.commands.serve; assert not {heavy} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
