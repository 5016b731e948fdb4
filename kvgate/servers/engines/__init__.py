"""One adapter for each engine."""

from kvgate.servers.engines.base import Engine
from kvgate.servers.engines.embedded import Embedded
from kvgate.servers.engines.llamacpp import LlamaCpp
from kvgate.servers.engines.sglang import Sglang
from kvgate.servers.engines.vllm import Vllm

ENGINES: dict[str, Engine] = {
    "embedded": Embedded(),
    "llamacpp": LlamaCpp(),
    "sglang": Sglang(),
    "vllm": Vllm(),
}
