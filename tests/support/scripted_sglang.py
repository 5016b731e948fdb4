"""The scripted server, with the flags, routes and log line that SGLang's source gives it."""

import argparse
import json
import os
import time

from scripted_server import Scripted

POOLS = {"auto": "bfloat16", "fp8_e4m3": "float8_e4m3fn"}


class Sglang(Scripted):
    ready_at = 0

    def routes(self):
        info = {
            "version": "1.0.1",
            "model_path": self.model,
            "kv_cache_dtype": self.kv,
            "attention_backend": "fa3",
            "max_total_num_tokens": 40_000 * (1 + (self.kv != "auto")),
            "page_size": 1,
            "disable_radix_cache": False,
            "device": "cuda",
        }
        card = {"id": self.name, "root": self.name, "max_model_len": 4096}
        routes = {"/server_info": info, "/v1/models": {"data": [card]}}
        if time.monotonic() > self.ready_at:
            self.note("ready")
            routes["/health"] = ""
        return routes


def main():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("command", choices=["serve"])
    for name in ("--model-path", "--host", "--port", "--served-model-name", "--attention-backend"):
        parser.add_argument(name)
    parser.add_argument("--kv-cache-dtype", choices=POOLS)
    parser.add_argument("--enable-cache-report", action="store_true", required=True)
    args, script = parser.parse_args(), json.loads(os.environ.get("SCRIPT", "{}"))
    pool = script.get("pool_dtype", POOLS[args.kv_cache_dtype])
    print(f"[TP0] KV Cache is allocated. dtype: torch.{pool}, #tokens: 40000, K size: 1 GB")
    names = args.served_model_name, args.model_path, args.kv_cache_dtype
    server = Sglang(script, int(args.port), *names, os.environ["EVENTS"])
    server.ready_at = time.monotonic() + script.get("warm_up", 0)
    server.serve_forever()


if __name__ == "__main__":
    main()
