"""One adapter for each engine, the lifetime of their processes, and proof of what they run."""

from kvgate.servers.embedded import Embedded
from kvgate.servers.engine import Engine
from kvgate.servers.llamacpp import LlamaCpp
from kvgate.servers.sglang import Sglang
from kvgate.servers.vllm import Vllm

ENGINES: dict[str, Engine] = {
    "embedded": Embedded(),
    "llamacpp": LlamaCpp(),
    "sglang": Sglang(),
    "vllm": Vllm(),
}
