"""Hold what a server was found to be running against what its arm asked for."""

from kvgate.core import Attestation, MeasurementError
from kvgate.profiles.schema import Arm

_FULL_PRECISION = {"auto", "bfloat16", "float16", "float32", "bf16", "f16", "f32"}
_LEAST_GAIN = 1.05
_ALIASES = {"fp8": "fp8_e4m3", "fp8_ds_mla": "fp8_e4m3", "nvfp4_ds_mla": "nvfp4"}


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
    ours = found.kv_capacity_tokens
    full = theirs.kv_capacity_tokens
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
