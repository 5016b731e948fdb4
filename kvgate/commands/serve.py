"""`kvgate serve`: run the embedded engine."""

import argparse
import dataclasses
from importlib.util import find_spec

from kvgate.core import InputError
from kvgate.embedded.faults import FAULTS, check_fault
from kvgate.embedded.formats import FORMATS, check_format
from kvgate.embedded.server import serve
from kvgate.embedded.settings import DEFAULT_MODEL, DEFAULT_POOL_MIB, Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    formats = f"one of {', '.join(FORMATS)}; or your own cache, as module:factory_or_class"
    add("--kv", required=True, metavar="FORMAT", help=formats)
    add("--port", required=True, type=int, metavar="N", help="on 127.0.0.1; 0 takes a free one")
    add("--model", default=DEFAULT_MODEL, metavar="ID_OR_DIR", help="default: %(default)s")
    add("--revision", metavar="R", help="the model's branch, tag or commit")
    add("--served-name", metavar="NAME", help="the name that requests use (default: the model id)")
    add(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        help="default: float32 on CPU, bfloat16 on CUDA",
    )
    add("--device", choices=["auto", "cpu", "cuda"], default="auto")
    add("--max-context", type=_positive, metavar="N", help="in tokens (default: the model's)")
    add("--chunk", type=_positive, metavar="N", help="tokens a prefill chunk (default: unchunked)")
    add(
        "--prefix-cache",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="reuse the stored openings of earlier prompts (default: on)",
    )
    add(
        "--pool-mib",
        type=_positive,
        metavar="N",
        help="KV pool budget (default: {cpu} on CPU, {cuda} on CUDA)".format(**DEFAULT_POOL_MIB),
    )
    add(
        "--kv-cache-dtype-skip-layers",
        dest="skip_layers",
        type=_index,
        nargs="+",
        default=(),
        metavar="N",
        help="layers to keep in full precision, counted from 0",
    )
    add("--random-weights", action="store_true", help="seeded weights from config.json, for timing")
    add("--fault", metavar="NAME", help=f"plant a fault, to test a gate: {', '.join(FAULTS)}")


def run(args: argparse.Namespace) -> int:
    check_format(args.kv)
    if args.fault is not None:
        check_fault(args.fault)
    if not 0 <= args.port <= 65535:
        raise InputError(f"--port {args.port} is not a port. Choose one from 0 to 65535.")
    if missing := [name for name in ("torch", "aiohttp") if find_spec(name) is None]:
        raise InputError(
            f"The embedded engine needs {' and '.join(missing)}. "
            "Install it with: pip install 'kvgate[embedded]'"
        )
    fields = {field.name: getattr(args, field.name) for field in dataclasses.fields(Settings)}
    serve(Settings(**fields), args.port)
    return 0


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _index(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a layer's number")
    return int(text)
