"""Check request bodies and turn them into jobs. Unknown fields are ignored, as in vLLM."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from jinja2 import TemplateError
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator
from transformers import PreTrainedTokenizerBase

from kvgate.embedded.generation import Job
from kvgate.embedded.model import Model

_DEFAULT_MAX_TOKENS = 16
_Count = Annotated[int, Field(ge=1)]
_Text = Annotated[str, Field(min_length=1)]
# Ignoring one of these would answer a different question from the one asked.
_ONLY: dict[str, object] = {
    "temperature": 0,
    "n": 1,
    "best_of": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "repetition_penalty": 1,
    "prompt_logprobs": None,
    "logit_bias": {},
    "stop_token_ids": [],
    "tools": [],
}


class ApiError(Exception):
    def __init__(self, message: str, param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.param = param
        self.status = status


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow")


class StreamOptions(Strict):
    include_usage: bool | None = None


class Body(Strict):
    model: str | None = None
    max_tokens: _Count | None = None
    min_tokens: Annotated[int, Field(ge=0)] = 0
    ignore_eos: bool = False
    stop: list[_Text] | _Text | None = None
    cache_salt: _Text | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    return_token_ids: bool | None = None
    kvgate_chunk: _Count | None = None

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        try:
            body = cls.model_validate_json(raw)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            param = str(first["loc"][0]) if first["loc"] else None
            raise ApiError(f"{param or 'body'}: {first['msg']}.", param) from None
        extra = body.model_extra or {}
        for name, only in _ONLY.items():
            if extra.get(name) not in (None, only):
                fix = f"Leave {name} out" + ("." if only is None else f" or set it to {only}.")
                raise ApiError(f"This engine decodes one plain greedy reply. {fix}", name)
        return body

    def _job(self, model: Model, prompt: list[int], max_tokens: int, **more: Any) -> Job:
        if not prompt:
            raise ApiError("The prompt is empty.", "prompt")
        if len(prompt) + max_tokens > model.max_context:
            raise ApiError(
                f"This model's maximum context length is {model.max_context} tokens, but the "
                f"request has {len(prompt)} in its prompt and asks for {max_tokens} more.",
                "prompt",
            )
        if self.min_tokens > max_tokens:
            raise ApiError(f"min_tokens must be at most max_tokens, {max_tokens}.", "min_tokens")
        _check_ids(model, prompt, "prompt")
        return Job(
            prompt=prompt,
            max_tokens=max_tokens,
            min_tokens=self.min_tokens,
            ignore_eos=self.ignore_eos,
            stop=[self.stop] if isinstance(self.stop, str) else self.stop or (),
            salt=self.cache_salt,
            chunk=self.kvgate_chunk,
            **more,
        )


class CompletionBody(Body):
    prompt: Annotated[list[Annotated[int, Field(strict=True)]], Field(fail_fast=True)] | str
    add_special_tokens: bool = True
    echo: bool | None = None
    logprobs: Annotated[int, Field(ge=0)] | None = None
    logprob_token_ids: list[int] | None = None
    return_tokens_as_token_ids: bool | None = None
    kvgate_forced_token_ids: Annotated[list[int], Field(min_length=1)] | None = None

    @field_validator("prompt", mode="before")
    @classmethod
    def _batch_of_one(cls, prompt: object) -> object:
        is_batch = (
            isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], list | str)
        )
        return prompt[0] if is_batch else prompt  # type: ignore[index]

    def job(self, model: Model) -> Job:
        prompt = self.prompt
        if isinstance(prompt, str):
            prompt = _tokenizer(model).encode(prompt, add_special_tokens=self.add_special_tokens)
        if self.logprobs is None and self.logprob_token_ids is not None:
            raise ApiError("logprob_token_ids needs logprobs to be set.", "logprob_token_ids")
        if (self.logprobs or 0) > model.vocab_size:
            raise ApiError(f"logprobs must be at most {model.vocab_size}.", "logprobs")
        forced = self.kvgate_forced_token_ids
        _check_ids(model, self.logprob_token_ids, "logprob_token_ids")
        _check_ids(model, forced, "kvgate_forced_token_ids")
        max_tokens = self.max_tokens or _DEFAULT_MAX_TOKENS
        if forced:
            max_tokens = min(len(forced), self.max_tokens or len(forced))
        return self._job(
            model,
            prompt,
            max_tokens,
            logprobs=self.logprobs,
            logprob_token_ids=self.logprob_token_ids,
            forced=forced,
            echo=bool(self.echo),
        )


class TextPart(Strict):
    text: str


class Message(Strict):
    role: str
    content: str | list[TextPart]

    def plain(self) -> dict[str, Any]:
        parts = self.content
        content = parts if isinstance(parts, str) else "\n".join(part.text for part in parts)
        return {**self.model_dump(), "content": content}


class ChatBody(Body):
    messages: Annotated[list[Message], Field(min_length=1)]
    max_completion_tokens: _Count | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] | None = None
    logprobs: bool | None = None
    echo: Literal[False] | None = None

    def job(self, model: Model) -> Job:
        if self.logprobs:
            raise ApiError("This engine gives logprobs on /v1/completions only.", "logprobs")
        if self.continue_final_message and self.add_generation_prompt:
            raise ApiError(
                "continue_final_message needs add_generation_prompt to be false.",
                "continue_final_message",
            )
        variables = self.chat_template_kwargs or {}
        if "chat_template" in variables:
            raise ApiError("A request cannot replace the chat template.", "chat_template_kwargs")
        tokenizer = _tokenizer(model)
        try:
            text = tokenizer.apply_chat_template(
                [message.plain() for message in self.messages],
                tokenize=False,
                add_generation_prompt=self.add_generation_prompt,
                continue_final_message=self.continue_final_message,
                **variables,
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise ApiError(f"The chat template failed: {error}", "messages") from None
        prompt = tokenizer.encode(str(text), add_special_tokens=False)
        room = max(1, model.max_context - len(prompt))
        return self._job(model, prompt, self.max_completion_tokens or self.max_tokens or room)


def _tokenizer(model: Model) -> PreTrainedTokenizerBase:
    if model.tokenizer is None:
        raise ApiError("This model has no tokenizer. Send token ids to /v1/completions.", "prompt")
    return model.tokenizer


def _check_ids(model: Model, ids: Sequence[int] | None, param: str) -> None:
    for token in (min(ids), max(ids)) if ids else ():
        if not 0 <= token < model.vocab_size:
            raise ApiError(
                f"Token id {token} is out of vocabulary: ids run from 0 to {model.vocab_size - 1}.",
                param,
            )
