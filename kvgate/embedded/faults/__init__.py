"""Faults to plant with `kvgate serve --fault`. The healthy code and the gates know none of them."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple, cast

from kvgate.core import InputError, suggest

if TYPE_CHECKING:
    from kvgate.embedded.engine import Engine


class Fault(NamedTuple):
    planter: str
    """A function in this package, as `module:name`, that breaks an engine in place."""
    cell: str | None
    """The cell that `kvgate selftest` tries first. Without one, it leaves the fault out."""
    error: str | None = None
    """If the right verdict is ERROR and not FAIL, words that its cause must hold."""


FAULTS: Mapping[str, Fault] = {
    "long-context": Fault("storage:long_context", "needle-512"),
    "partial-group": Fault("storage:partial_group", "needle-256"),
    "decode-flush": Fault("storage:decode_flush", "drift-256"),
    "mid-context": Fault("storage:mid_context", "needle-depths-256"),
    "some-prompts": Fault("storage:some_prompts", "drift-256"),
    "late-decode": Fault("storage:late_decode", "drift-far-256"),
    "late-garbage": Fault("replies:late_garbage", "generation-128"),
    "half-loop": Fault("replies:half_loop", "generation-128"),
    "open-calls": Fault("replies:open_calls", "dataset-calls"),
    "key-error": Fault("scaled_error:more_key_error", "drift-256"),
    "unused-format": Fault("scaled_error:no_error", "drift-256", "the format is not in effect"),
    "ignored-flag": Fault("serving:ignored_flag", "needle-256", "KV dtype did not take effect"),
    "chunk-offset": Fault("serving:chunk_offset", "integrity-chunks"),
    "full-block": Fault("serving:full_block", "integrity-boundaries"),
    "early-death": Fault("serving:early_death", "integrity-long", "was killed by SIGKILL"),
    "first-batch": Fault("serving:first_batch", "integrity-first"),
    "mixed-batch": Fault("reuse:mixed_batch", "integrity-bursts"),
    "prefix-collision": Fault("reuse:prefix_collision", "integrity-isolation"),
    "recycled-blocks": Fault("reuse:recycled_blocks", "integrity-wrap"),
    "no-hits": Fault("reuse:no_hits", "integrity-warm"),
    "slow-decode": Fault("slow:slow_decode", "decode-160"),
    "slow-gaps": Fault("slow:slow_gaps", "decode-gaps-160"),
    "slow-40": Fault("slow:slow_40", "ttft-128"),
    "spikes": Fault("slow:spikes", "ttft-128"),
    # For a GPU's threshold of 5%. It is within a CPU's, where PASS is the right verdict.
    "slow-10": Fault("slow:slow_10", None),
}


def check_fault(name: str) -> None:
    if name not in FAULTS:
        raise InputError(f"The embedded engine has no fault {name!r}. {suggest(name, FAULTS)}")


def plant(name: str, engine: Engine) -> None:
    check_fault(name)
    planter = pkgutil.resolve_name(f"{__name__}.{FAULTS[name].planter}")
    cast("Callable[[Engine], None]", planter)(engine)
