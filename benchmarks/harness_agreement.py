"""Score the example task with the harness itself and with kvgate, on one server, item by item.

python benchmarks/harness_agreement.py [KV]
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from timing_verdicts import ROOT, gate, servers

from kvgate.run.selection import load_profile
from kvgate.servers.endpoint import Endpoint

CPU = ROOT / "kvgate/profiles/cpu.toml"
TASKS = ROOT / "examples/evidence/tasks"


# Prefix hits would have the second tool's prefills read the stored cache, and change its replies.
PROFILE = """
version = 2
extends = "cpu"
reference = "{kv}"
server.args = ["--device", "cpu", "--no-prefix-cache"]
lmeval = {{ tasks = ["lookup"], include_path = "{tasks}", margin = 0.1, floor = 0.1 }}
"""


def by_harness(url, folder):
    (served,) = Endpoint(url, "").models()
    tokenizer = load_profile(CPU).model
    command = [sys.executable, "-m", "lm_eval", "--model=local-completions", "--tasks=lookup"]
    command += [f"--model_args=model={served},tokenizer={tokenizer},base_url={url}/v1/completions"]
    command += [f"--include_path={TASKS}", "--log_samples", f"--output_path={folder}"]
    subprocess.run(command, check=True)
    (samples,) = Path(folder).rglob("samples_*.jsonl")
    rows = map(json.loads, samples.read_text().splitlines())
    return {row["doc_id"]: (row["exact_match"], row["resps"][0][0]) for row in rows}


def by_kvgate(url, kv, profile):
    """Record a baseline, which spends the full budget on that server alone."""
    folder = profile.parent
    flags = f"--kv-profile={profile}", f"--kv-baselines={folder}", f"--kv={kv}", f"--kv-url={url}"
    (cell,), _ = gate("-m", "lmeval", *flags, "--kv-update-baselines")
    seen = [row["arm"] for row in cell["rows"]]
    return {each["metrics"]["doc_id"]: (each["value"], each.get("reply", "")) for each in seen}


if __name__ == "__main__":
    os.chdir(ROOT)
    kv = sys.argv[1] if sys.argv[1:] else "int2_kivi"
    with tempfile.TemporaryDirectory() as folder:
        profile = Path(folder, "kvgate.toml")
        profile.write_text(PROFILE.format(kv=kv, tasks=TASKS))
        with servers(profile, arm=(kv, "")) as urls:
            theirs = by_harness(urls["arm"], folder)
            ours = by_kvgate(urls["arm"], kv, profile)
    same = sum(ours.get(document) == found for document, found in theirs.items())
    right = sum(score for score, _ in theirs.values())
    print(f"{same} of {len(theirs)} have the same score and reply; {right:.0f} are right")
