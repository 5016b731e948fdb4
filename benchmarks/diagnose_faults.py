"""Plant seeded faults in a user's cache, and see what `kvgate diagnose` makes of each.

python benchmarks/diagnose_faults.py faults FIRST_SEED COUNT
python benchmarks/diagnose_faults.py healthy FIRST_SEED COUNT

Even seeds put 2 bits in place of 4 in one layer. The search gets no good build to compare with.
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tomli_w
from planted_cache import KINDS

LAYERS, GROUP = 30, 32


def draw(seed):
    rng = random.Random(seed)
    kind = rng.choice(list(KINDS)[1:]) if seed % 2 else "two bits"
    begins_late = kind == "too long" or rng.random() < 0.6
    return {
        "kind": kind,
        "layers": [rng.randrange(LAYERS)],
        "tensor": rng.choice(["keys", "values", "both"]),
        "phase": rng.choice(["prefill", "decode", "both"]),
        "from_position": rng.randrange(40, 440) if begins_late else 0,
    }


def diagnose(seed, fault):
    env = {"PYTHONPATH": str(Path(__file__).resolve().parent), "FAULT": json.dumps(fault)}
    arm = {"kv": "planted_cache:planted", "env": env}
    profile = {"version": 2, "extends": "cpu", "drift": {"seed": seed}, "arms": {"mine": arm}}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kvgate.toml").write_text(tomli_w.dumps(profile))
        command = [sys.executable, "-m", "kvgate", "diagnose", "--kv=mine", "--json"]
        return json.loads(subprocess.run(command, cwd=folder, stdout=subprocess.PIPE).stdout)


def is_right(found, fault):
    if not fault:
        return found["finished"] and not found["found"] and not found["layers"]
    position = found["from_position"]
    return (
        found["layers"][:1] == fault["layers"]
        and (found["tensor"], found["phase"]) == (fault["tensor"], fault["phase"])
        and position is not None
        and abs(position - fault["from_position"]) <= GROUP
    )


if __name__ == "__main__":
    what, first, count = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    for seed in range(first, first + count):
        fault = draw(seed) if what == "faults" else {}
        began = time.monotonic()
        found = diagnose(seed, fault)
        answer = [found[key] for key in ("layers", "tensor", "phase", "from_position")]
        verdict = "right" if is_right(found, fault) else "WRONG"
        seconds = time.monotonic() - began
        print(seed, list(fault.values()), "->", answer, verdict, f"{seconds:.0f} s", flush=True)
