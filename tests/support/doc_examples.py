"""Invented files under the names that the docs' commands use."""

import json

from kvgate.analysis.ledger import DEFAULT_COMPONENT, LEDGER_NAME
from kvgate.core.checks import CheckResult
from kvgate.core.observations import Observation, Row
from kvgate.core.results import CellResult, RunResult, write_results


def write_examples(folder):
    def write(name, rows):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))

    for name in ("bf16", "fp8"):
        write(f"{name}.jsonl", [{"id": n, "score": 1} for n in range(9)])
    for name in ("auto", "fp8"):
        row = {"metrics": ["acc", "acc_norm"], "acc": 1, "acc_norm": 1}
        write(f"{name}/samples_arc.jsonl", [row | {"doc_id": n} for n in range(9)])
    for seconds, name in enumerate(("old", "new", "cap320k-a", "cap512k-a"), 1):
        write(f"{name}.jsonl", [request(rep, seconds + rep / 100) for rep in range(5)])
    for name in ("tp2", "tp4"):
        write(f"runs/{name}/{LEDGER_NAME}", map(batch, range(9)))
    for day, name in enumerate(("main", "branch", "run", "report", "nights/1", "nights/2"), 1):
        write_results(folder / name, results(day))


def request(rep, seconds):
    kind = {"type": "request", "concurrency": 1, "cache_state": "cold", "prompt_tokens": 32000}
    usage = {"prompt_tokens_details": {"cached_tokens": 0}}
    return kind | {"rep": rep, "ttft_s": seconds, "usage": usage}


def batch(number):
    times = {"total_time_ms": 300, "component_ledger_ms": {DEFAULT_COMPONENT: 100}}
    return {"request_ids": [number], "request_num_tokens": [8192], "execution_time": times}


def results(day):
    seen = [Observation(id=f"needle-512/{n}", value=1, prompt="p") for n in range(9)]
    rows = [Row(arm=each, reference=each) for each in seen]
    names = {"gate": "needle", "cell": "needle-512", "arm": "fp8", "reference": "auto"}
    check = CheckResult(
        name="effect", against="auto", verdict="pass", items=9, difference=0, margin=0.5
    )
    cell = CellResult(**names, verdict="pass", checks=[check], rows=rows)
    subject = {"kvgate": "0.1.0", "profile": "cpu", "engine": "embedded", "model": "m"}
    started = f"2026-03-0{day}T02:00:00+00:00"
    return RunResult(**subject, started=started, verdict="pass", cells=[cell])
