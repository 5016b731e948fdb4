"""Let two vLLM servers start at once on one GPU.

A worker sizes its pool by how the whole device's free memory changes while it loads, so it would
count the other's as its own. KVGATE_TURN names a file to wait for, or is `now`.
"""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any


def share_gpu(module: Any) -> None:
    turn = os.environ.get("KVGATE_TURN")
    if not turn:
        return
    init_device = module.Worker.init_device
    warm_up = module.Worker.compile_or_warm_up_model
    undo: list[Callable[[], None]] = []

    @functools.wraps(init_device)
    def init_in_turn(*args: Any, **kwargs: Any) -> Any:
        if turn == "now":
            undo.extend(_show_own_memory())
        while turn != "now" and not Path(turn).exists():
            time.sleep(0.05)
        print("kvgate: this start shares the GPU", flush=True)
        return init_device(*args, **kwargs)

    @functools.wraps(warm_up)
    def warm_up_and_undo(*args: Any, **kwargs: Any) -> Any:
        outcome = warm_up(*args, **kwargs)
        while undo:
            undo.pop()()
        return outcome

    module.Worker.init_device = init_in_turn
    module.Worker.compile_or_warm_up_model = warm_up_and_undo


def _show_own_memory() -> list[Callable[[], None]]:
    """From its first reading on, free memory moves only by what this process's torch reserves."""
    import torch

    real = torch.cuda.mem_get_info
    first: list[int] = []

    def own(device: Any = None) -> tuple[int, int]:
        reserved = torch.cuda.memory_reserved(device)
        if not first:
            free, total = real(device)
            first.extend([free + reserved, total])
        return first[0] - reserved, first[1]

    undo: list[Callable[[], None]] = []
    for owner, name in ((torch.cuda, "mem_get_info"), (torch.accelerator, "get_memory_info")):
        if hasattr(owner, name):
            undo.append(functools.partial(setattr, owner, name, getattr(owner, name)))
            setattr(owner, name, own)
    return undo
