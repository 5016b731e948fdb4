"""Hold what a server was found to be running against what its arm asked for."""

from kvgate.core import Attestation, MeasurementError, Model
from kvgate.core.architecture import Cache
from kvgate.profiles.schema import Arm

LEAST_GAIN = 1.05
RECIPE_JOINT = "_swa_"
"""In a name such as nvfp4_swa_fp8, the second format is that of the sliding-window layers."""
_FULL_PRECISION = {"auto", "bfloat16", "float16", "float32", "bf16", "f16", "f32"}
_LEAST_FULL_PRECISION_BYTES = 2
# A config can overstate a cache a little, and every format of 8 bits gains more than this.
_LEAST_GAIN_ON_CONFIG = 1.5
_ALIASES = {"fp8": "fp8_e4m3", "fp8_ds_mla": "fp8_e4m3", "nvfp4_ds_mla": "nvfp4"}


def storage(kv: str) -> str:
    """Return one name for all spellings of a format."""
    return "auto" if kv in _FULL_PRECISION else _ALIASES.get(kv, kv)


def check_arm(arm: Arm, found: Attestation) -> None:
    if found.kv_dtype is not None and storage(found.kv_dtype) != storage(arm.kv):
        raise MeasurementError(
            f"the KV dtype did not take effect: {arm.key} asks for {arm.kv}, but its server "
            f"runs {found.kv_dtype}. {_dtype_fix(arm.kv, found.kv_dtype)}"
        )
    if arm.source is not None and found.kv_plugin:
        raise MeasurementError(served_by_plugin(arm, found.kv_plugin))
    if arm.backend and found.backend and arm.backend.upper() not in found.backend.split("+"):
        raise MeasurementError(
            f"the backend did not take effect: {arm.key} asks for {arm.backend}, but its server "
            f"runs {found.backend}. Choose one that this hardware and KV dtype support."
        )


def _dtype_fix(asked: str, found: str) -> str:
    if asked == "auto":
        return "Name the model's own dtype, such as bfloat16, instead of auto."
    if found in asked.split(RECIPE_JOINT):
        return f"It needs both full and sliding-window layers. On this model, gate {found}."
    return "Check the arm's args, its executable or URL, and the server's log."


def served_by_plugin(arm: Arm, plugin: str) -> str:
    return (
        f"{arm.key} declares a source, but its format {arm.kv} is served by the plugin {plugin}, "
        "so that source is not what would be gated. Check out the branch that adds the format, "
        "or remove `source` to gate the plugin."
    )


def must_gain(arm: Arm, reference: Arm) -> bool:
    """Say whether the arm's pool must hold more tokens than its reference's."""
    return arm.packed and storage(arm.kv) != "auto" and storage(reference.kv) == "auto"


def are_sized_alike(arm: Arm, reference: Arm) -> bool:
    """Other settings can shrink a pool freely."""
    names = ("args", "dtype", "max_context")
    return all(getattr(arm, name) == getattr(reference, name) for name in names)


def speaks_for_itself(arm: Arm, found: Attestation, reference: Arm, model: Model) -> bool:
    """Say whether a look at the reference's server could show nothing more about the arm's."""
    if reference.url or (arm.url and not found.model):
        return False
    if not must_gain(arm, reference) or found.kv_capacity_tokens is None:
        return True
    return _bytes_show_gain(found, model)


def _bytes_show_gain(found: Attestation, model: Model) -> bool:
    stored = None if found.hybrid else found.bytes_per_token
    return stored is not None and 0 < _LEAST_GAIN_ON_CONFIG * stored <= full_precision_bytes(model)


def full_precision_bytes(model: Model) -> int:
    """Return what a token takes in 16 bits, or 0 unless each layer keeps every token or none."""
    try:
        layers = model.architecture.layers
    except MeasurementError:
        return 0
    if any(layer.cache not in (Cache.FULL, Cache.NONE) for layer in layers):
        return 0
    elements = sum(
        2 * layer.kv_heads * layer.head_size for layer in layers if layer.cache is Cache.FULL
    )
    return _LEAST_FULL_PRECISION_BYTES * elements


def check_capacity(
    arm: Arm, found: Attestation, reference: Arm, theirs: Attestation, model: Model
) -> None:
    """Catch a server that names the format and ignores it: its pool is no larger."""
    ours = found.kv_capacity_tokens
    full = theirs.kv_capacity_tokens
    if not must_gain(arm, reference) or ours is None or full is None:
        return
    if found.pool_share != theirs.pool_share:
        if _bytes_show_gain(found, model):
            return
        raise MeasurementError(
            f"nothing shows that the KV dtype took effect: {arm.name} and {reference.name} had "
            "different shares of the GPU, so their pools do not compare. Set together = false."
        )
    # Memory profiling varies a little between launches.
    alike = found.hardware == theirs.hardware is not None and are_sized_alike(arm, reference)
    if ours == full or (alike and ours < LEAST_GAIN * full):
        raise MeasurementError(
            f"the KV dtype did not take effect: {arm.name} holds {ours:,} tokens, hardly more than "
            f"the {full:,} of {reference.name} at full precision. If its format is only simulated, "
            f"or the pool's size is pinned in tokens, set packed = false in [arms.{arm.name}]. "
            "`kvgate doctor` gives the gain that this model's layers allow."
        )
