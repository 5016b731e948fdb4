"""Lay out generated tokens as vLLM's replies and stream frames."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

from kvgate.embedded.generation import Ending, Job, Step

Json = dict[str, Any]


class Reply(ABC):
    id_prefix: str
    whole_object: str
    frame_object: str

    def __init__(self, model_name: str, job: Job, *, token_ids: bool) -> None:
        self._job = job
        self._token_ids = token_ids
        self._first = True
        self._head = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model_name,
        }

    @abstractmethod
    def _content(self, steps: Sequence[Step], *, streaming: bool) -> Json: ...

    def whole(self, steps: Sequence[Step], ending: Ending) -> Json:
        choices = [self._choice(steps, streaming=False)]
        return {
            **self._head,
            "object": self.whole_object,
            "choices": choices,
            **self._usage(ending),
        }

    def frame(self, step: Step) -> Json:
        choices = [self._choice([step], streaming=True)]
        return {**self._head, "object": self.frame_object, "choices": choices}

    def usage_frame(self, ending: Ending) -> Json:
        return {**self._head, "object": self.frame_object, "choices": [], **self._usage(ending)}

    def _choice(self, steps: Sequence[Step], *, streaming: bool) -> Json:
        ending = steps[-1].ending
        choice = {
            "index": 0,
            **self._content(steps, streaming=streaming),
            "finish_reason": ending.reason if ending else None,
        }
        if self._token_ids:
            choice["token_ids"] = [step.token for step in steps]
        self._first = False
        return choice

    def _usage(self, ending: Ending) -> Json:
        return {
            "usage": {
                "prompt_tokens": len(self._job.prompt),
                "completion_tokens": ending.completion_tokens,
                "total_tokens": len(self._job.prompt) + ending.completion_tokens,
                "prompt_tokens_details": {"cached_tokens": ending.cached_tokens},
            },
            "kvgate": {
                "chunks": [asdict(chunk) for chunk in ending.chunks],
                "cache_bytes": ending.cache_bytes,
            },
        }


class CompletionReply(Reply):
    id_prefix = "cmpl"
    whole_object = frame_object = "text_completion"

    def __init__(
        self, model_name: str, job: Job, *, token_ids: bool, label: Callable[[int], str]
    ) -> None:
        super().__init__(model_name, job, token_ids=token_ids)
        self._label = label
        self._offset = 0

    def _content(self, steps: Sequence[Step], *, streaming: bool) -> Json:
        content: Json = {
            "text": "".join(step.text for step in steps),
            "logprobs": None if self._job.logprobs is None else self._logprobs(steps),
        }
        if self._token_ids and self._first:
            content["prompt_token_ids"] = self._job.prompt
        return content

    def _logprobs(self, steps: Sequence[Step]) -> Json:
        table: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for step in steps:
            row = step.logprobs or {}
            table["tokens"].append(self._label(step.token))
            table["token_logprobs"].append(row.get(step.token))
            table["top_logprobs"].append({self._label(token): row[token] for token in row} or None)
            table["text_offset"].append(self._offset)
            self._offset += len(step.text)
        return table


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    frame_object = "chat.completion.chunk"

    def _content(self, steps: Sequence[Step], *, streaming: bool) -> Json:
        message = {"role": "assistant"} if self._first else {}
        message["content"] = "".join(step.text for step in steps)
        return {"delta" if streaming else "message": message, "logprobs": None}


def error_body(message: str, status: int, param: str | None = None) -> Json:
    kinds = {404: "NotFoundError", 500: "InternalServerError"}
    kind = kinds.get(status, "BadRequestError")
    return {"error": {"message": message, "type": kind, "param": param, "code": status}}
