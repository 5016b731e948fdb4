from types import SimpleNamespace

from kvgate.profiles.schema import Arm
from kvgate.servers.engines import ENGINES


def cache(mib, cells, kind, seqs="1/1"):
    return (
        f"llama_kv_cache: size = {mib:7.2f} MiB ({cells:6} cells,  30 layers,  {seqs} seqs), "
        f"K ({kind}): {mib / 2:7.2f} MiB, V ({kind}): {mib / 2:7.2f} MiB\n"
    )


def test_the_main_models_growing_cache_is_the_one_attested():
    log = (
        "creating non-SWA KV cache, size = 4096 cells\n"
        + cache(48, 4096, "q8_0", seqs="4/1")
        + "creating     SWA KV cache, size = 512 cells\n"
        + cache(30, 512, "q8_0")
        + "srv    load_model: loading draft model 'small.gguf'\n"
        + cache(9, 4096, "f16")
    )
    facts = ENGINES["llamacpp"].facts(SimpleNamespace(get_json=lambda route: {}), log)
    assert (facts["kv_dtype"], facts["bytes_per_token"]) == ("q8_0", 48 * 256)


def test_the_micro_batch_is_attested_as_clamped_and_not_left_to_be():
    log = "llama_context: n_batch       = 64\nllama_context: n_ubatch      = 64\n"
    engine = ENGINES["llamacpp"]
    assert engine.facts(SimpleNamespace(get_json=lambda route: {}), log)["chunk"] == "64"
    flags = engine.flags(Arm(name="f16", kv="f16", reference="f16", chunk_size=4096))
    assert flags[flags.index("--batch-size") + 1] == "4096"
