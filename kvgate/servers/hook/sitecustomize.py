"""Record where a server imports its engine from, and give vLLM the hooks that kvgate needs.

kvgate puts this folder on the server's PYTHONPATH. Asking the interpreter that really runs is
the only way to see through wrappers, editable installs and shadowing folders. This runs in the
engine's environment, so it uses the standard library alone, and nothing newer than Python 3.10.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import json
import os
import sys
from pathlib import Path
from typing import Any

# The functions of kvgate_vllm_hooks, by the module that each is given once it is imported.
_HOOKS = {
    "vllm.model_executor.layers.attention.attention": "report_layers",
    "vllm.v1.sample.logits_processor": "force_in_v1_runner",
    "vllm.v1.worker.gpu.sample.sampler": "force_in_v2_runner",
    "vllm.v1.worker.cpu.sampler": "force_in_v2_runner",
    "vllm.v1.worker.gpu_worker": "time_steps",
}


class _Witness:
    def __init__(self, package: str, record: str, hooks: dict[str, str]) -> None:
        self._package = package
        self._record = Path(record)
        self._hooks = hooks

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self._package and name not in self._hooks:
            return None
        for finder in sys.meta_path:
            if finder is self or not hasattr(finder, "find_spec"):
                continue
            if spec := finder.find_spec(name, path, target):
                if name == self._package:
                    self._note(spec)
                else:
                    _follow_import(spec.loader, self._hooks[name])
                return spec
        return None

    def _note(self, spec: importlib.machinery.ModuleSpec) -> None:
        if spec.origin and self._record.parent.is_dir():
            with self._record.open("a", encoding="utf-8") as file:
                file.write(f"{Path(spec.origin).resolve().parent}\n")
        if survey := os.environ.get("KVGATE_SURVEY"):
            Path(survey).write_text(json.dumps(_format_plugins()))
            os._exit(0)  # importing the engine would take many seconds


def _follow_import(loader: Any, hook: str) -> None:
    execute = loader.exec_module

    def execute_and_hook(module: Any) -> None:
        execute(module)
        try:
            getattr(importlib.import_module("kvgate_vllm_hooks"), hook)(module)
        except Exception as error:  # a fork may have changed anything, and must still start
            print(f"kvgate: the hook {hook} does not fit this vLLM: {error!r}", flush=True)

    loader.exec_module = execute_and_hook


def _format_plugins() -> list[tuple[str, str, str]]:
    """Return each format that a plugin adds, with the plugin's name and folder."""
    from importlib.metadata import entry_points

    found = []
    for point in entry_points(group="kvgate.kv_formats"):
        spec = importlib.util.find_spec(point.module.partition(".")[0])
        if point.dist and spec and spec.origin:
            name = f"{point.dist.name} {point.dist.version}"
            found.append((point.name, name, str(Path(spec.origin).parent)))
    return found


def _run_the_shadowed_module() -> None:
    here = Path(__file__).resolve().parent
    rest = [entry for entry in sys.path if Path(entry).resolve() != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", rest)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    if _record := os.environ.get("KVGATE_SOURCE_RECORD"):
        _wanted = os.environ.get("KVGATE_HOOKS", "").split()
        _hooks = {module: hook for module, hook in _HOOKS.items() if hook in _wanted}
        sys.meta_path.insert(0, _Witness(os.environ["KVGATE_SOURCE_PACKAGE"], _record, _hooks))
    _run_the_shadowed_module()
