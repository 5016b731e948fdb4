import os
import re
from dataclasses import replace

from kvgate.core import Attestation, MeasurementError, Model, one_line
from kvgate.core.text import remember_secret
from kvgate.profiles.schema import Arm
from kvgate.servers.attestation import check_arm
from kvgate.servers.chunks import ChunkRecords, InReply
from kvgate.servers.endpoint import Endpoint
from kvgate.servers.engines import ENGINES
from kvgate.servers.server import Server, card_facts

_KEY_NAMES = ("KVGATE_API_KEY", "VLLM_API_KEY")
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")


class UrlServer(Server):
    """A server that someone else started. What it does not show stays unverified."""

    def __init__(self, arm: Arm, url: str, model: Model) -> None:
        super().__init__(arm)
        self._model = model
        endpoint = Endpoint(url, model.name, patience=arm.request_timeout)
        endpoint = replace(endpoint, key=_api_key(arm, endpoint))
        status, text = endpoint.get("/v1/models")
        if status in (0, 401, 403):
            problem = f"answered HTTP {status}" if status else f"gave no reply ({one_line(text)})"
            name = arm.api_key_env or _KEY_NAMES[0]
            fix = f"Set {name} to its key" if status else "Check the URL and that it is running"
            raise MeasurementError(f"the server for {arm.key} {problem}. {fix}.")
        cards = endpoint.models()
        matches = [name for name, card in cards.items() if model.name in (name, card.get("root"))]
        if not matches and len(cards) > 1:
            raise MeasurementError(
                f"the server for {arm.key} does not list {model.name}. Pass one of its models "
                f"with --kv-model: {one_line(', '.join(cards), 300)}."
            )
        self.endpoint = replace(endpoint, model=next(iter(matches or cards), model.name))
        self._is_named = bool(matches)
        found = Attestation(engine="url").with_facts(card_facts(cards.get(self.endpoint.model, {})))
        dialects = []
        for engine in ENGINES.values():
            facts = engine.facts(self.endpoint, "")
            found = found.with_facts(facts)
            if facts.get("version"):
                dialects.append(engine.dialect(self.endpoint))
        self.dialect = next(iter(dialects), self.dialect)
        if (
            not model.is_local
            and found.model != model.name
            and _HUB_ID.fullmatch(found.model or "")
        ):
            raise MeasurementError(
                f"the server for {arm.key} runs {found.model}, not {model.name}. If that is "
                f"meant, pass --kv-model={found.model}."
            )
        self.attestation = found.model_copy(update={"model": model.label if matches else None})
        check_arm(arm, self.attestation)

    def chunk_records(self) -> ChunkRecords:
        return InReply()  # `kvgate serve` has them, and other servers ignore the request

    def notes(self) -> list[str]:
        notes = []
        if not self._is_named:
            notes.append(
                f"unverified: the server for {self.arm.key} does not list {self._model.label}, "
                "whose tokenizer made the prompts; if it runs another model, pass --kv-model"
            )
        if self.attestation.kv_dtype is None:
            notes.append(f"unverified: the server for {self.arm.key} does not show its KV dtype")
        return notes


def _api_key(arm: Arm, endpoint: Endpoint) -> str | None:
    # A key meant for OpenAI must not leave this machine for another host unasked.
    usual = [*_KEY_NAMES, "OPENAI_API_KEY"] if endpoint.is_loopback else _KEY_NAMES
    names = [arm.api_key_env] if arm.api_key_env else usual
    for name in names:
        if key := os.environ.get(name, "").strip():
            remember_secret(key)
            if not (key.isascii() and key.isprintable()):
                raise MeasurementError(f"{name} holds characters that no key has. Set it again.")
            return key
    if arm.api_key_env:
        raise MeasurementError(f"{arm.key} takes its key from {arm.api_key_env}. Export it.")
    return None
