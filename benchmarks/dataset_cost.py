"""Time `kvgate plan -m dataset`, which reads and checks the file as a run's start does.

python benchmarks/dataset_cost.py [ROWS ...]
"""

import csv
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from multiprocessing import Pool
from pathlib import Path

from kvgate.workloads.prose import sentence


def write(path, count):
    rng = random.Random(0)
    texts = [" ".join(sentence(rng) for _ in range(6)) for _ in range(1000)]
    rows = ({"prompt": f"{n}. {rng.choice(texts)}", "answer": str(n)} for n in range(count))
    if path.suffix == ".parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(rows)), path)
        return
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, ["prompt", "answer"])
            writer.writeheader()
            writer.writerows(rows)
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)


def measure(count, suffix):
    """Return the wall seconds, the CPU seconds and the peak MB of one whole command."""
    with tempfile.TemporaryDirectory() as folder:
        with Pool(1) as writer:  # a child's peak memory starts from its parent's
            writer.apply(write, (Path(folder, "rows" + suffix), count))
        profile = Path(folder, "kvgate.toml")
        profile.write_text(f'version = 2\nextends = "cpu"\ndataset.big.path = "rows{suffix}"')
        command = [sys.executable, "-m", "kvgate", "plan", "-mdataset", f"--kv-profile={profile}"]
        started = time.perf_counter()
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
        if status:
            sys.exit("kvgate plan failed")
        return time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 977


if __name__ == "__main__":
    for count in map(int, sys.argv[1:] or (100_000, 1_000_000)):
        for suffix in (".jsonl", ".csv", ".parquet"):
            wall, cpu, peak = measure(count, suffix)
            print(f"{count:>9,} rows {suffix:8} {wall:5.1f} s, CPU {cpu:5.1f} s, {peak:4.0f} MB")
