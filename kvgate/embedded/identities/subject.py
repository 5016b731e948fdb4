"""One model reading one memo: the prefills that the steps share, each made when first needed."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from kvgate.embedded.identities.backend import Backend, Floats
from kvgate.embedded.identities.memo import Memo, build_prompts

_SPARE_TOKENS = 3  # for a space, a quote or bold marks before the answer


@dataclass(frozen=True)
class Reply:
    logits: Floats
    """Of the first token."""
    text: str


class Subject:
    def __init__(self, backend: Backend[Any], memo: Memo) -> None:
        self.backend = backend
        self.memo = memo
        self.prompts = build_prompts(memo, backend.tokenizer)
        self.tokens = len(self.prompts.prefix)
        self.is_plain = backend.kv == "auto"

    @cached_property
    def reference(self) -> Reply:
        return self.reply_cold(self.prompts.prefix + self.prompts.question)

    @cached_property
    def plain(self) -> Any:
        """The prefix in the plain cache. Steps must fork it before they append."""
        return self.prefill(own=False)

    @cached_property
    def own(self) -> Any:
        """The prefix in the arm's cache."""
        return self.plain if self.is_plain else self.prefill(own=True)

    def prefill(self, *, own: bool) -> Any:
        cache = self.backend.new_cache(own=own)
        self.backend.feed(cache, self.prompts.prefix, 0)
        return cache

    def ask(self, cache: Any) -> Floats:
        """Append the question to a cache of the prefix."""
        return self.backend.feed(cache, self.prompts.question, self.tokens)

    def reply(self, cache: Any) -> Reply:
        return self._reply(cache, self.prompts.question, self.tokens)

    def reply_cold(self, prompt: list[int]) -> Reply:
        return self._reply(self.backend.new_cache(own=False), prompt, 0)

    def knows(self, reply: Reply) -> bool:
        return self.memo.answer in reply.text

    def _reply(self, cache: Any, tokens: list[int], position: int) -> Reply:
        tokenizer = self.backend.tokenizer
        length = len(tokenizer.encode(self.memo.answer, add_special_tokens=False)) + _SPARE_TOKENS
        logits = self.backend.feed(cache, tokens, position)
        said = [int(logits.argmax())]
        while len(said) < length and said[-1] != tokenizer.eos_token_id:
            at = position + len(tokens) + len(said) - 1
            said.append(int(self.backend.feed(cache, said[-1:], at).argmax()))
        return Reply(logits, tokenizer.decode(said, skip_special_tokens=True).strip())
