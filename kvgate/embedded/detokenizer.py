"""Turn tokens into text as they come, and end it at a stop string."""

from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

_CONTEXT = 4  # tokens of the prompt that decide, for one, whether a word starts with a space


def token_text(tokenizer: PreTrainedTokenizerBase | None, token: int) -> str:
    return f"<{token}>" if tokenizer is None else str(tokenizer.decode([token]))


class Detokenizer:
    def __init__(
        self, tokenizer: PreTrainedTokenizerBase | None, prompt: Sequence[int], stop: Sequence[str]
    ) -> None:
        self.stopped = False
        self._tokenizer = tokenizer
        self._stop = stop
        self._context = list(prompt[-_CONTEXT:])
        self._undecoded: list[int] = []
        self._held = ""

    def push(self, token: int, *, may_stop: bool = True) -> str:
        """Return the text that is now certain: no half character, no start of a stop string."""
        self._undecoded.append(token)
        text = self._held + self._advance(final=False)
        if may_stop and (found := [text.index(stop) for stop in self._stop if stop in text]):
            self.stopped, self._held, self._undecoded = True, "", []
            return text[: min(found)]
        certain = len(text) - max((_overlap(text, stop) for stop in self._stop), default=0)
        self._held = text[certain:]
        return text[:certain]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held + self._advance(final=True)

    def _advance(self, *, final: bool) -> str:
        text = self._decode(self._context + self._undecoded)
        if text.endswith("\N{REPLACEMENT CHARACTER}") and not final:
            return ""
        before = self._decode(self._context)
        if not text.startswith(before):  # the prompt ended inside a character
            before = before.rstrip("\N{REPLACEMENT CHARACTER}")
        if new := text[len(before) :]:
            self._context, self._undecoded = self._undecoded, []
        return new

    def _decode(self, tokens: list[int]) -> str:
        if self._tokenizer is None:
            return "".join(token_text(None, token) for token in tokens)
        decode = self._tokenizer.decode
        return str(decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False))


def _overlap(text: str, stop: str) -> int:
    """The length of the longest end of `text` that is an unfinished `stop`."""
    lengths = range(min(len(text), len(stop) - 1), 0, -1)
    return next((length for length in lengths if text.endswith(stop[:length])), 0)
