"""What a server was found to be running, held against what its arm asked for."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from kvgate.errors import MeasurementError

if TYPE_CHECKING:
    from kvgate.profiles.schema import Arm

_FULL_PRECISION = {"auto", "bfloat16", "float16", "float32", "bf16", "f16", "f32"}
# Baselines from before these were attested have not changed for lacking them.
_NOT_ALWAYS_STORED = {"kv_built_in", "hybrid", "chunk"}
_LEAST_GAIN = 1.05
_ALIASES = {"fp8": "fp8_e4m3", "fp8_ds_mla": "fp8_e4m3", "nvfp4_ds_mla": "nvfp4"}


class Attestation(BaseModel):
    """None means unverified: the server gave no evidence."""

    model_config = ConfigDict(defer_build=True)

    engine: str
    version: str | None = None
    model: str | None = None
    kv_dtype: str | None = None
    kv_built_in: bool | None = None
    """Whether the source that the server imported lists the format."""
    kv_plugin: str | None = None
    """The name and version of the plugin that serves the format."""
    backend: str | None = None
    kv_capacity_tokens: int | None = None
    bytes_per_token: float | None = None
    max_context: int | None = None
    block_size: int | None = None
    prefix_caching: bool | None = None
    hybrid: bool | None = None
    """The model has state-space layers beside attention."""
    chunk: int | None = None
    hardware: str | None = None
    source: str | None = None
    """`checkout` or `installed package`. Its path stays out of stored files."""
    commit: str | None = None
    dirty: bool | None = None
    changes: str | None = None
    """A digest of the uncommitted changes."""
    flags: list[str] = Field(default_factory=list)

    def with_facts(self, facts: dict[str, Any]) -> Attestation:
        """Add what a server said. A missing or unreadable fact stays as it was."""
        known = self.model_dump()
        for name, value in facts.items():
            if name in known and value not in (None, "None", ""):
                try:
                    known = Attestation.model_validate(known | {name: value}).model_dump()
                except ValidationError:
                    continue
        return Attestation.model_validate(known)

    def differences(self, stored: Attestation) -> list[str]:
        before, now = stored.model_dump(), self.model_dump()
        return [
            f"{name} {_shown(before[name])} -> {_shown(now[name])}"
            for name in now
            if before[name] != now[name]
            if before[name] is not None or name not in _NOT_ALWAYS_STORED
        ]


def _shown(value: object) -> str:
    return (
        " ".join(value) if isinstance(value, list) else "unknown" if value is None else str(value)
    )


def storage(kv: str) -> str:
    """Return one name for all spellings of a format."""
    return "auto" if kv in _FULL_PRECISION else _ALIASES.get(kv, kv)


def check_arm(arm: Arm, found: Attestation) -> None:
    if found.kv_dtype is not None and storage(found.kv_dtype) != storage(arm.kv):
        fix = (
            "Name the model's own dtype, such as bfloat16, instead of auto."
            if arm.kv == "auto"
            else "Check the arm's args, its executable or URL, and the server's log."
        )
        raise MeasurementError(
            f"the KV dtype did not take effect: {arm.key} asks for {arm.kv}, but its server "
            f"runs {found.kv_dtype}. {fix}"
        )
    if arm.source is not None and found.kv_plugin:
        raise MeasurementError(served_by_plugin(arm, found.kv_plugin))
    if arm.backend and found.backend and arm.backend.upper() not in found.backend.split("+"):
        raise MeasurementError(
            f"the backend did not take effect: {arm.key} asks for {arm.backend}, but its server "
            f"runs {found.backend}. Choose one that this hardware and KV dtype support."
        )


def served_by_plugin(arm: Arm, plugin: str) -> str:
    return (
        f"{arm.key} declares a source, but its format {arm.kv} is served by the plugin {plugin}, "
        "so that source is not what would be gated. Check out the branch that adds the format, "
        "or remove `source` to gate the plugin."
    )


def check_capacity(arm: Arm, found: Attestation, reference: Arm, theirs: Attestation) -> None:
    """Catch a server that names the format and ignores it: its pool is no larger."""
    packs = arm.packed and storage(arm.kv) != "auto" and storage(reference.kv) == "auto"
    ours, full = found.kv_capacity_tokens, theirs.kv_capacity_tokens
    if not packs or ours is None or full is None:
        return
    # Memory profiling varies a little between launches. Other settings can shrink a pool freely.
    alike = found.hardware == theirs.hardware is not None and all(
        getattr(arm, name) == getattr(reference, name) for name in ("args", "dtype", "max_context")
    )
    if ours == full or (alike and ours < _LEAST_GAIN * full):
        raise MeasurementError(
            f"the KV dtype did not take effect: {arm.name} holds {ours:,} tokens, hardly more than "
            f"the {full:,} of {reference.name} at full precision. If its format is only simulated, "
            f"or the pool's size is pinned in tokens, set packed = false in [arms.{arm.name}]."
        )
