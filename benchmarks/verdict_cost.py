"""What a verdict costs, beside an earlier commit in the same run.

contexts    contexts and starts of a needle cell, on scripted servers
errors      how often the needle's rule is wrong, in simulation
gate        the time of `make gate`, also beside a busy loop on each core
run FLAGS   the time and starts of pytest with these flags. Fill vLLM's compile cache first
"""

import argparse
import inspect
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean

import numpy as np
import tomli_w
from tokenizers import Tokenizer, decoders, models

REPOSITORY = Path(__file__).parents[1]
MARGIN = 0.05
BUDGET = 800
SEEDS = 12
# Qwen3-4B's shape on an 80 GiB GPU, which the `gpu` profile is made for.
CONFIG = {"model_type": "qwen3", "num_hidden_layers": 36, "num_key_value_heads": 8, "head_dim": 128}
TOKEN_BYTES = 36 * 2 * 8 * 128 * 2
ON_A_GPU = """
from kvgate.core import Model, hardware

hardware.has_gpu = lambda: True
hardware.gpu_memories = lambda devices: (80 * 2**30,)
Model.weight_bytes = 8_050_000_000
"""


def importing(tree):
    paths = filter(None, [str(tree), os.environ.get("PYTHONPATH")])
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths)}


def pytest_in(folder, tree, *words):
    """Run the gates with the kvgate of `tree`, and return their results."""
    command = [sys.executable, "-m", "pytest", "--kv-report=report", *words]
    shutil.rmtree(folder / "report", ignore_errors=True)
    with (folder / "pytest.log").open("w") as log:
        subprocess.run(command, cwd=folder, env=importing(tree), stdout=log, check=False)
    return json.loads((folder / "report" / "results.json").read_text())


def write_byte_model(folder):
    folder.mkdir(parents=True)
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    (folder / "config.json").write_text(json.dumps(CONFIG))


def scripted_cell(folder, tree, flips, seed, **needle):
    """Return the contexts that both servers got, their starts, and whether the cell passed."""
    events = folder / "events.jsonl"
    events.unlink(missing_ok=True)
    arms = {}
    for kv, tokens in (("auto", 200_000), ("fp8", 400_000)):
        pool = f"Available KV cache memory: {200_000 * TOKEN_BYTES / 2**30:.2f} GiB"
        script = {"loss": flips / 2, "seed": f"{kv} {seed}", "capacity": tokens, "log": pool}
        arms[kv] = {"env": {"SCRIPT": json.dumps(script | {"delay": 0.02})}}
    table = {"lengths": [1024], "all_depths": False, "margin": MARGIN, "items": BUDGET}
    server = {
        "executable": [sys.executable, str(REPOSITORY / "tests/support/scripted_vllm.py")],
        "args": ["--gpu-memory-utilization", "0.9"],
        "max_context": 49152,
        "concurrency": 32,
        "env": {"EVENTS": str(events)},
    }
    profile = {"version": 2, "model": str(folder / "model"), "select": ["fp8"], "arms": arms}
    profile |= {"server": server, "needle": table | {"round": 320, "floor": 0.8} | needle}
    (folder / "kvgate.toml").write_text(tomli_w.dumps(profile))
    verdict = pytest_in(folder, tree, "-m", "needle")["verdict"]
    seen = [json.loads(line) for line in events.read_text().splitlines()]
    prefilled = {(each["pid"], each["opening"]) for each in seen if each["event"] == "request"}
    return len(prefilled), sum(each["event"] == "start" for each in seen), verdict == "pass"


def contexts(scratch, trees):
    cases = [(name, flips, {}) for flips in (0, 0.05) for name in trees]
    cases.append(("now", 0.05, {"questions": 8}))
    for name, tree in trees.items():
        write_byte_model(scratch / f"{name} project" / "model")
        shutil.copytree(tree / "tests_quality", scratch / f"{name} project" / "tests_quality")
        (scratch / f"{name} project" / "conftest.py").write_text(ON_A_GPU)
    for name, flips, needle in cases:
        folder = scratch / f"{name} project"
        seeds = range(SEEDS if flips else 1)
        runs = [scripted_cell(folder, trees[name], flips, seed, **needle) for seed in seeds]
        prefilled, starts, passed = map(fmean, zip(*runs, strict=True))
        print(
            f"{name}, {flips:.0%} of questions flip {needle or ''}: a mean of {prefilled:.0f} "
            f"contexts and {starts:.1f} starts, and {passed:.0%} pass",
            flush=True,
        )


def paired(rng, score, lost, gained, questions=1):
    """Return each context's difference, for a reference with this score."""
    luck = rng.random((BUDGET, questions))
    reference = luck < score
    arm = (reference & (luck >= lost)) | (luck >= 1 - gained)
    return arm.mean(axis=1) - reference.mean(axis=1)


LOSSES = {
    "5% of contexts are lost whole": (1, 0.05, 0),
    "10% are lost and 5% gained": (0.9, 0.1, 0.05),
    "5% of 8 questions a context are lost": (1, 0.05, 0, 8),
}
HARMLESS = {
    f"{flips:.0%} flip at a score of {score}": (score, flips / 2, flips / 2)
    for flips in (0.05, 0.1)
    for score in (0.8, 0.95)
}


def pass_rate(case, runs):
    """Go by the stakes that the imported kvgate has for the needle."""
    from kvgate.stats.paired import PairedTest

    stakes = {}
    if (Path(inspect.getfile(PairedTest)).parent / "stakes.py").exists():
        from kvgate.stats.stakes import bold_if_no_redder

        stakes["stakes"] = bold_if_no_redder(MARGIN, BUDGET, 0.05)
    rng = np.random.default_rng(list(map(ord, str(case))))
    passed = 0
    for _ in range(runs):
        test = PairedTest(MARGIN, 0.05, 0.05 / 4, **stakes)
        test.extend(paired(rng, *case))
        passed += test.verdict() == "pass"
    return passed / runs


def slice_pass_rate(loss, runs):
    """One of 12 slices loses this much, so the whole cell is within its margin of 10 points."""
    from kvgate import Observation, Row, Terms
    from kvgate.workloads.judges.scores import ScoreJudge

    slices = list("abcdefghijkl")
    passed = 0
    for seed in range(runs):
        rng = np.random.default_rng(seed)
        judge = ScoreJudge(Terms("auto", 0, 0.05, 0.05 / 4, True), 0.1, 0.5, slices)
        for part, luck in zip(rng.choice(slices, BUDGET), rng.random(BUDGET), strict=True):
            right = Observation(id="", prompt="", value=1, slice=part)
            is_lost = part == slices[0] and luck < loss
            judge.add(Row(arm=right.model_copy(update={"value": 1 - is_lost}), reference=right))
            if judge.settled:
                break
        passed += not any(check.is_red for check in judge.conclude())
    return passed / runs


def rates():
    for name, case in LOSSES.items():
        print(f"  {name}: {pass_rate(case, 10_000):.2%} of 10,000 runs pass")
    for name, case in HARMLESS.items():
        print(f"  {name}: {1 - pass_rate(case, 40_000):.3%} of 40,000 runs are red")
    for loss in (0.5, 0.85, 1):
        print(f"  a slice loses {loss:.0%}: {slice_pass_rate(loss, 1000):.1%} of 1,000 runs pass")


def errors(_, trees):
    for name, tree in trees.items():
        print(name, flush=True)
        subprocess.run([sys.executable, __file__, "rates"], env=importing(tree), check=True)


def timed_run(name, tree, flags):
    shutil.rmtree(tree / ".kvgate", ignore_errors=True)
    began = time.monotonic()
    results = pytest_in(tree, tree, *flags)
    seconds = time.monotonic() - began
    cells = [f"{cell['cell']} {cell['verdict']} on {cell['items']}" for cell in results["cells"]]
    # A start's log is named for its arm, and then its day, its time and a random part.
    starts = Counter(log.name.rsplit("-", 3)[0] for log in tree.glob("report/logs/*.log"))
    print(f"{name}: {seconds:.0f} s; starts {dict(starts)}; {', '.join(cells)}", flush=True)
    return seconds


def run(_, trees, *flags):
    before, now = (timed_run(name, tree, flags) for name, tree in trees.items())
    print(f"now over before: {now / before:.2f}")


def gate(_, trees):
    flags = ["-m", "needle", "--kv=int4_kivi", "--kv-profile=cpu"]
    before, now = (timed_run(name, tree, flags) for name, tree in trees.items())
    with ExitStack() as loops:
        for core in os.sched_getaffinity(0):
            loop = loops.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            loops.callback(loop.kill)
            os.sched_setaffinity(loop.pid, {core})
        busy = timed_run("now, beside busy loops", trees["now"], flags)
    print(f"now over before: {now / before:.2f}; busy over quiet: {busy / now:.2f}")


def trees_in(scratch, commit):
    """Return a copy of that commit, and one of the working tree."""
    trees = {commit: scratch / "before", "now": scratch / "now"}
    archive = Path(commit)
    if not archive.is_file():
        archive = scratch / "before.tar"
        subprocess.run(["git", "archive", "-o", archive, commit], cwd=REPOSITORY, check=True)
    shutil.unpack_archive(archive, trees[commit])
    shutil.copytree(REPOSITORY, trees["now"], ignore=shutil.ignore_patterns(".*"))
    return trees


def main():
    measures = {"contexts": contexts, "errors": errors, "gate": gate, "run": run}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--before", default="877c6f0", help="a commit, or its `git archive`")
    parser.add_argument("--keep", type=Path, help="a new folder for both trees and their logs")
    parser.add_argument("measure", choices=measures)
    parser.add_argument("flags", nargs=argparse.REMAINDER)
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        scratch = (asked.keep or Path(temporary)).resolve()
        scratch.mkdir(exist_ok=True)
        measures[asked.measure](scratch, trees_in(scratch, asked.before), *asked.flags)


if __name__ == "__main__":
    rates() if sys.argv[1:] == ["rates"] else main()
