"""Time a one-test pytest run in an empty project, with the plugin and with `-p no:kvgate`.

python benchmarks/plugin_overhead.py
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PAIRS = 40
SIDES = {
    "with kvgate": [],
    "-p no:kvgate": ["-p", "no:kvgate"],
    "with no plugin at all": ["--disable-plugin-autoload"],
}


def seconds(folder, flags):
    started = time.perf_counter()
    command = [sys.executable, "-m", "pytest", "-q", *flags]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return time.perf_counter() - started


if __name__ == "__main__":
    times = {name: [] for name in SIDES}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_sum.py").write_text("def test_sum():\n    assert 1 + 1 == 2\n")
        seconds(folder, [])
        for number in range(PAIRS):
            for name in list(SIDES)[:: -1 if number % 2 else 1]:
                times[name].append(seconds(folder, SIDES[name]))
    ours = times.pop("with kvgate")
    print(f"with kvgate: {1000 * statistics.median(ours):.0f} ms")
    for name, theirs in times.items():
        added = statistics.median(a - b for a, b in zip(ours, theirs, strict=True))
        ratio = statistics.median(a / b for a, b in zip(ours, theirs, strict=True))
        print(f"against {name}: {1000 * added:+.1f} ms, {ratio:.3f}x (median of {PAIRS} pairs)")
