"""The command line and start-up of a scripted `vllm serve`, for faults and fast tests.

SCRIPT, a JSON object in the environment, says how it behaves. EVENTS names a file to which it
appends a line when it starts and for each request.

The tests start this very often, so it imports only what each start needs.
"""

import argparse
import json
import os
import signal
import sys
import time
from pathlib import Path

from vllm_flags import announce


def has_started(kv):
    events = Path(os.environ["EVENTS"])
    return events.exists() and f'"start", "kv": "{kv}"' in events.read_text()


def read_script(env):
    script = json.loads(env.get("SCRIPT", "{}"))
    if "file" in script:  # kvgate would hide a variable's values in the log
        return json.loads(Path(script["file"]).read_text())
    return script


def main(on_listening=lambda: None):
    script = read_script(os.environ)
    if script.get("imports"):
        import vllm  # noqa: F401
    if sys.argv[-1] == "--version":
        return
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for name in ("command", "model", "--port", "--served-model-name", "--kv-cache-dtype"):
        parser.add_argument(name)
    parser.add_argument("--max-num-batched-tokens")
    parser.add_argument("--fault")
    parser.add_argument("--kv-cache-dtype-skip-layers", nargs="+", default=[], dest="skipped")
    args, others = parser.parse_known_args()
    script |= script.get("planted", {}).get(args.fault, {})
    script |= script.get("on_share", {}).get(others[-1] if others else "", {})
    if script.get("first_start") and not has_started(args.kv_cache_dtype):
        script |= script["first_start"]
    if layers := script.get("layer_drifts"):
        lossy = [drift for layer, drift in enumerate(layers) if str(layer) not in args.skipped]
        script["drift"] = sum(drift**2 for drift in lossy) ** 0.5
        script["capacity"] = 80_000 - 5_000 * len(args.skipped)
    if unknown := [word for word in others if word in script.get("unknown_flags", [])]:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    if script.get("runner") == "V1" and "--enable-trace-replay" in others:
        sys.exit("  Value error, trace replay requires Model Runner V2")
    if int(args.max_num_batched_tokens or 8192) < script.get("chunk_floor", 0):
        sys.exit(
            f"AssertionError: In Mamba cache align mode, block_size ({script['chunk_floor']}) "
            f"must be <= max_num_batched_tokens ({args.max_num_batched_tokens})."
        )
    hooks = os.environ.get("KVGATE_HOOKS", "")
    if script.get("cuda") and "time_steps" in hooks:
        script["timed_ms"] = script["true_ms"]
        print("kvgate: steps are timed on the GPU")
    if "force_in" not in hooks and script.get("forces") == "processor":
        del script["forces"]
    if "--max-logprobs" in others:
        script["max_logprobs"] = int(others[others.index("--max-logprobs") + 1])
    if "--enable-sleep-mode" in others and script.get("refuses") == "sleep mode":
        sys.exit("ValueError: Sleep mode is not supported on current platform.")
    if (turn := os.environ.get("KVGATE_TURN")) and script.get("refuses") != "hook":
        while turn != "now" and not Path(turn).exists():
            time.sleep(0.01)
        print("kvgate: this start shares the GPU")
    if script.get("lacks_pool"):
        sys.exit("ValueError: No available memory. Try increasing `gpu_memory_utilization`")
    script["connector"], script["drafts"] = announce(others, script)
    print(script.get("log", ""), flush=True)
    time.sleep(script.get("starts_after", 0))
    if "exit" in script:
        sys.exit(script["exit"])
    sys.modules["ssl"] = None  # http.server can do without it
    from scripted_server import Scripted

    server = Scripted(
        script,
        int(args.port),
        script.get("name", args.served_model_name),
        args.model,
        args.kv_cache_dtype,
        os.environ.get("EVENTS"),
    )
    server.chunk = args.max_num_batched_tokens
    if script.get("stubborn"):
        import subprocess

        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        sleeper = [sys.executable, "-c", "import time; time.sleep(120)"]
        for own_session in (False, True):
            server.note("child", pid=subprocess.Popen(sleeper, start_new_session=own_session).pid)
    device = os.environ.get("CUDA_VISIBLE_DEVICES")
    turn = turn and Path(turn).name
    channel = [os.environ.get(f"VLLM_NIXL_SIDE_CHANNEL_{part}") for part in ("HOST", "PORT")]
    server.note("start", device=device, owner=os.getppid(), turn=turn, args=others, channel=channel)
    on_listening()
    server.serve_forever()


if __name__ == "__main__":
    main()
