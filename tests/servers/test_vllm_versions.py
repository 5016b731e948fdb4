"""What differs from vLLM 0.19 to 0.36, with log lines in the shapes that their sources print."""

import json
from types import SimpleNamespace

import pytest
from project import SCRIPTED, scripted

from kvgate.cli import main
from kvgate.profiles.finding import BUILT_IN
from kvgate.profiles.schema import Arm
from kvgate.run.selection import load_profile
from kvgate.servers.engines import ENGINES

PLUGIN = {"labels": {"cache_dtype_plugin": "vllm-kivi 0.1.0"}}
ENTRY_POINTS = """[kvgate.kv_formats]
int4_kivi = vllm_kivi
[kvgate.engine_releases]
0.26 = vllm_kivi
0.36 = vllm_kivi
"""
RECIPE = {"cache_dtype": "nvfp4", "sliding_window_cache_dtype": "fp8"}
PIPELINE = "load_format=auto, tensor_parallel_size=1, pipeline_parallel_size=2, "


def facts(log, asked="fp8"):
    metrics = f'vllm:cache_config_info{{cache_dtype="{asked}"}} 1.0'
    endpoint = SimpleNamespace(get=lambda route: (200, metrics), get_json=lambda route: {})
    found = ENGINES["vllm"].facts(endpoint, log)
    return found["backend"], found["kv_dtype"]


@pytest.mark.parametrize(
    ("script", "dropped"),
    [
        ({"unknown_flags": ["--enable-scale-out", "--enable-trace-replay"]}, 2),
        ({"unknown_flags": ["--enable-scale-out"]}, 1),
        ({"unknown_flags": ["--enable-scale-out"], "runner": "V1"}, 2),
        ({"runner": "V1"}, 1),
        ({}, 0),
    ],
)
def test_nightlys_flags_start_on_every_version(project, script, dropped):
    args = load_profile(BUILT_IN / "nightly.toml").server.args
    project.profile(server={"args": args}, arms={"fp8": scripted(**script)})
    run = project.run()
    assert run.verdicts == ["pass"]
    kept = [word for word in run.cell["servers"]["fp8"]["flags"] if word in args]
    assert len(kept) == len(args) - dropped
    assert ("which this vLLM refuses" in run.text) == bool(dropped)


def test_any_other_unknown_flag_is_an_error(project):
    arm = project.scripted_by_file(unknown_flags=["--my-kernel"]) | {"args": ["--my-kernel"]}
    project.profile(arms={"fp8": arm})
    project.run().assert_error("unrecognized arguments: --my-kernel")


def test_a_checkpoint_that_overrides_an_explicit_reference_is_an_error(project):
    arms = {"bfloat16": scripted(log="(EngineCore pid=7) kvgate: an attention layer stores fp8")}
    project.profile(reference="bfloat16", arms=arms)
    project.run().assert_error("bfloat16 asks for bfloat16, but its server runs fp8")


def test_only_attention_over_the_cache_is_attested_from_the_table():
    log = """Backends selected for Big (big):
  layer     | count | backend                              | modules
  attention |    48 | GDN_ATTN                             | model.layers.[0-2, 4-6].linear_attn
  attention |    27 | FLASH_ATTN                           | visual.blocks.[0-26].attn.attn
  attention |    16 | DEEPSEEK_V32_INDEXER [kv_cache=fp8]  | model.layers.[3, 7].indexer.k_cache
  attention |    16 | TRITON_ATTN                          | model.layers.[3, 7].self_attn.attn
  moe       |    64 | TritonExperts                        | model.layers.[0-63].mlp.experts
Backends selected for Draft (draft):
  attention |     1 | FLASHINFER [kv_cache=fp8]            | model.layers.0.self_attn.attn
"""
    assert facts(log) == ("TRITON_ATTN", "auto")
    shared = "attention | 43 | FLASH_ATTN | visual.blocks.[0-26].attn, model.layers.[3, 7].attn"
    assert facts(shared) == ("FLASH_ATTN", "auto")


def test_moe_and_vision_kernels_are_not_the_backend_before_the_table():
    log = """Using backend AttentionBackendEnum.FLASH_ATTN for vit attention
Using TRITON backend for Unquantized MoE
Using MARLIN backend for MXFP8 GEMM
Using FLASHINFER attention backend out of potential backends: ['FLASHINFER', 'TRITON_ATTN'].
"""
    assert facts(log) == ("FLASHINFER", "fp8")


@pytest.fixture
def installed(project):
    """A vLLM with two formats and the plugin beside it. Return an arm that imports them."""
    site = project.path / "site"
    files = {
        "vllm/__init__.py": "",
        "vllm/_version.py": "__version__ = version = '0.26.0'",
        "vllm/config/cache.py": 'CacheDType = Literal["auto", "fp8"]',
        "vllm_kivi/__init__.py": "",
        "vllm_kivi-0.1.0.dist-info/METADATA": "Name: vllm-kivi\nVersion: 0.1.0\n",
        "vllm_kivi-0.1.0.dist-info/entry_points.txt": ENTRY_POINTS,
    }
    for name, text in files.items():
        (site / name).parent.mkdir(parents=True, exist_ok=True)
        (site / name).write_text(text)

    def arm(**script):
        env = {"PYTHONPATH": str(site), "SCRIPT": json.dumps({"imports": True} | script)}
        return {"env": env, "executable": SCRIPTED}

    return arm


def test_every_report_says_where_a_format_came_from(project, installed, capsys):
    project.profile(arms={"auto": installed(), "int4_kivi": installed(**PLUGIN)})
    run = project.run("--kv=int4_kivi")
    assert (run.verdicts, project.starts) == (["pass"], ["int4_kivi", "auto"])
    assert run.cell["servers"]["int4_kivi"]["kv_plugin"] == "vllm-kivi 0.1.0"
    assert "KV dtype auto (built in)" in run.text
    assert main(["report", "report", "--markdown", "report.md", "--html", "report.html"]) == 0
    for text in (run.text, *(path.read_text() for path in project.path.glob("report.*"))):
        assert "KV dtype int4_kivi (from the plugin vllm-kivi 0.1.0)" in text


def test_the_plugin_never_stands_in_for_a_declared_source(project, installed, serve):
    source = {"source": "./site"}
    project.profile(arms={"int4_kivi": installed(**PLUGIN) | source})
    project.run("--kv=int4_kivi").assert_error("served by the plugin vllm-kivi 0.1.0")
    url = f"--kv-url={serve('int4_kivi', **PLUGIN).url}"
    project.run("--kv=int4_kivi", url).assert_error("served by the plugin")
    assert main(["doctor", "--kv=int4_kivi"]) == 2


def test_an_edit_to_the_plugin_ends_a_resume(project, installed):
    project.profile(arms={"int4_kivi": installed(fault="http500", at=11, **PLUGIN)})
    project.run("--kv=int4_kivi").assert_error("HTTP 500")
    assert "items of int4_kivi were journalled" in project.run("--kv=int4_kivi", "--kv-resume").text
    (project.path / "site/vllm_kivi/__init__.py").write_text("# edited")
    assert (
        "int4_kivi has another configuration" in project.run("--kv=int4_kivi", "--kv-resume").text
    )


def test_doctor_names_the_version_the_formats_and_each_gates_method(
    project, installed, capsys, monkeypatch
):
    monkeypatch.setattr("kvgate.core.hardware.gpu_name", lambda devices: "A GPU")
    project.profile(
        server=installed() | {"chunk_size": 64},
        drift={"lengths": [64]},
        chunk={"lengths": [128], "size": 64, "threshold": 0.05},
    )
    assert (main(["doctor", "--kv=int4_kivi"]), project.starts) == (0, [])
    text = capsys.readouterr().out
    for words in (
        "vllm 0.26.0",
        "its formats: auto, fp8",
        "the plugin vllm-kivi 0.1.0 adds: int4_kivi",
        "will use forced decoding by a logits processor",
        "will use kvgate's step timer",
    ):
        assert words in text
    assert main(["doctor", "--kv=int2_kivi"]) == 2
    assert "pip install ./fixtures/vllm-kivi" in capsys.readouterr().out


def test_layers_that_all_store_full_precision_outrank_the_flag():
    assert facts("kvgate: an attention layer stores auto")[1] == "auto"
    assert facts("kvgate: an attention layer stores auto", asked="bfloat16")[1] == "bfloat16"


def test_nan_logits_are_not_taken_for_a_hook_that_does_not_fit(project, installed):
    table = {"lengths": [64], "positions": 8, "far_positions": 0, "tail": 0.5, "items": 6}
    arms = {"auto": installed(forces="processor"), "fp8": installed(overflows=True)}
    project.profile(needle=False, drift=table, arms=arms)
    run = project.run()
    run.assert_error("answered HTTP 400: Out of range float", "Its logits hold NaN or infinity")
    assert "portable" not in run.cell["error"]


def test_drift_does_not_step_around_a_hook_that_does_not_fit(project, installed):
    table = {"lengths": [64], "positions": 8, "far_positions": 0, "tail": 0.5, "items": 6}
    arms = {"auto": installed(), "fp8": installed(drift=0.1)}
    project.profile(needle=False, drift=table, arms=arms)
    words = "did not decode the tokens that it was given. It cannot be made to decode a given text"
    project.run().assert_error(words, "portable = true")
    project.profile(needle=False, drift=table | {"portable": True}, arms=arms)
    assert project.run().verdicts == ["pass"]


def test_doctor_refuses_a_release_that_the_plugin_refuses(project, installed, capsys, monkeypatch):
    monkeypatch.setattr("kvgate.core.hardware.gpu_name", lambda devices: "A GPU")
    project.profile(server=installed())
    (project.path / "site/vllm/_version.py").write_text("__version__ = version = '0.30.1'")
    assert main(["doctor", "--kv=int4_kivi"]) == 2
    assert "serves int4_kivi on 0.26, 0.36, and this is vllm 0.30.1" in capsys.readouterr().out
    assert main(["doctor", "--kv=fp8"]) == 0
    assert "adds: int4_kivi" not in capsys.readouterr().out


def layers_that_store(*dtypes):
    return "\n".join(f"kvgate: an attention layer stores {dtype}" for dtype in dtypes)


def test_a_recipe_is_attested_by_both_of_its_dtypes(project):
    arm = scripted(labels=RECIPE, log=layers_that_store("fp8", "nvfp4"))
    project.profile(arms={"nvfp4_swa_fp8": arm, "nvfp4": arm})
    assert project.run("--kv=nvfp4_swa_fp8").verdicts == ["pass"]
    project.run("--kv=nvfp4").assert_error("asks for nvfp4, but its server runs nvfp4_swa_fp8")


@pytest.mark.parametrize("stored", ["nvfp4", "fp8"])
def test_a_recipe_with_one_dtype_unused_is_an_error(project, stored):
    project.profile(arms={"nvfp4_swa_fp8": scripted(labels=RECIPE, log=layers_that_store(stored))})
    project.run("--kv=nvfp4_swa_fp8").assert_error(f"On this model, gate {stored}.")


def test_a_pipeline_is_attested_by_all_of_its_stages():
    first_stage = "attention | 2 | FLASH_ATTN | model.layers.[0-1].attn\n"
    log = first_stage + layers_that_store("auto", "fp8")
    assert facts(PIPELINE + "\n" + log)[1] == "fp8"
    assert facts(log)[1] == "auto"


def test_doctor_promises_a_pipeline_no_step_times(project, installed, capsys, monkeypatch):
    monkeypatch.setattr("kvgate.core.hardware.gpu_name", lambda devices: "A GPU")
    project.profile(
        server=installed() | {"chunk_size": 64, "args": ["-pp", "2"]},
        chunk={"lengths": [128], "size": 64, "threshold": 0.05},
    )
    main(["doctor", "-m", "chunk"])
    assert "will use estimates" in capsys.readouterr().out


def test_a_pipeline_sleeps_only_if_the_host_holds_every_stage(monkeypatch):
    memory = 50 * 2**30
    monkeypatch.setattr("kvgate.core.hardware.memory", lambda: 2 * memory)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=memory))
    endpoint = SimpleNamespace(
        post=lambda route, timeout: (200, ""), get_json=lambda route: {"is_sleeping": True}
    )
    arm = Arm(name="a", kv="a", reference="a")
    stage = "Model loading took 20.0 GiB memory"
    assert ENGINES["vllm"].sleep(arm, endpoint, stage) is None
    assert "for 40 GiB of weights" in ENGINES["vllm"].sleep(arm, endpoint, PIPELINE + stage)
