import math
import random
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean
from typing import Any, Self

from kvgate.core import CellResult, Item, Model, Observation, Row, digest
from kvgate.core.wording import PROMPT_LOGPROBS
from kvgate.servers import Client, Installation
from kvgate.workloads.base import ScoreWorkload
from kvgate.workloads.lmeval import harness
from kvgate.workloads.lmeval.harness import Document, LmevalSettings
from kvgate.workloads.tasks import complete

_USUAL_TOKENS = 256
_CHANGE_THE_SCORE = {"max_tokens", "add_bos_token"}


class Lmeval(ScoreWorkload[LmevalSettings]):
    """One task or group of lm-evaluation-harness, asked as its `local-completions` model asks."""

    gate = "lmeval"
    Settings = LmevalSettings

    def __init__(self, settings: LmevalSettings, model: Model, task: str) -> None:
        super().__init__(settings, model, task)
        self._task = task
        self._documents: list[Document] = []

    @classmethod
    def cells(cls, settings: LmevalSettings, model: Model) -> Iterable[Self]:
        return [cls(settings, model, task) for task in dict.fromkeys(settings.tasks)]

    def prepare(self, progress: Callable[[str], None]) -> None:
        if not self._documents:
            progress(f"the harness is building {self._task}")
            self._documents = harness.load(self._task, self.settings, self.model)
            random.Random(f"{self.settings.seed}/{self.name}").shuffle(self._documents)

    @property
    def budget(self) -> int:
        return min(self.settings.items, len(self._documents) or self.settings.items)

    @property
    def slices(self) -> Sequence[str]:
        parts = sorted(set(map(self._part, self._documents)) - {""})
        return parts if len(parts) > 1 else ()

    def _part(self, document: Document) -> str:
        """Name its task within a group, and its length."""
        names = document.task.task_name, document.length
        return " ".join(name for name in names if name and name != self._task)

    def reference_floor(self) -> float:
        return self.settings.floor_above(fmean(each.chance for each in self._documents))

    @property
    def _is_generated(self) -> bool:
        return all(document.is_generated for document in self._documents)

    def uses(self, installed: Installation) -> str:
        return "greedy completions" if self._is_generated else "prompt logprobs"

    @property
    def caveat(self) -> str | None:
        return None if self._is_generated else PROMPT_LOGPROBS

    def item(self, index: int) -> Item:
        document = self._documents[index]
        if document.is_generated:
            prompts = [self._encode(request.args[0]) for request in document.requests]
            starts = []
        else:
            pairs = [self._encode_pair(*request.args[:2]) for request in document.requests]
            prompts = [context + rest for context, rest in pairs]
            starts = [len(context) for context, _ in pairs]
        part = self._part(document) or None
        facts = {"document": document, "starts": starts, "tokens": sum(map(len, prompts))}
        return Item(self.item_id(index), prompts, document.target, part, facts)

    def _encode(self, text: str) -> list[int]:
        encode = self.model.encode if self.settings.add_bos_token else self.model.encode_plain
        return encode(text)

    def _encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        """White space between the two counts towards the continuation."""
        opening = self._encode(context.rstrip())
        if not opening:
            return [self.model.first_token], self.model.encode_plain(context + continuation)
        return opening, self._encode(context + continuation)[len(opening) :]

    async def ask(self, client: Client, item: Item, reference: Observation | None) -> Observation:
        document = item.facts["document"]
        metrics = {"doc_id": document.requests[0].doc_id}
        if not document.is_generated:
            choices = zip(item.prompt, item.facts["starts"], strict=True)
            scored = [await _loglikelihood(client, *choice) for choice in choices]
            series = [logprob for logprob, _ in scored]
            best = f"choice {series.index(max(series))}"
            return item.observed(document.score(scored), reply=best, series=series, metrics=metrics)
        replies = [
            await complete(client, prompt, **self._sampling(request.args[1]))
            for prompt, request in zip(item.prompt, document.requests, strict=True)
        ]
        score = document.score([reply.text for reply in replies])
        return item.observed(
            score, reply=replies[0].text, finish=replies[0].finish, metrics=metrics
        )

    def _sampling(self, asked: dict[str, Any]) -> dict[str, Any]:
        until = asked.get("until") or []
        own = asked.get("max_tokens") or asked.get("max_gen_toks") or _USUAL_TOKENS
        return {
            "max_tokens": self.settings.max_tokens or int(own),
            "stop": [text for text in ([until] if isinstance(until, str) else until) if text],
        }

    def describe(self, result: CellResult, rows: Sequence[Row]) -> None:
        graded = sorted(
            {f"{each.metric} after the filter {each.filter}" for each in self._documents}
        )
        result.notes.append(
            f"the harness's {', '.join(graded)}; it has {len(self._documents):,} documents"
        )
        asked = [each.requests[0].args[1] for each in self._documents if each.is_generated]
        if any(each.get("do_sample") or each.get("temperature") for each in asked):
            result.notes.append("the task asks for sampling, and kvgate decodes greedily")
        same = [row.arm.series == row.reference.series for row in rows if row.reference]
        if same and all(same) and not self._is_generated and result.arm != result.reference:
            result.notes.append(
                "UNCHECKED: both sides gave the very same logprobs, so this task did not read "
                "what differs between their caches. Gate a generation task too"
            )

    def identity(self) -> dict[str, Any]:
        firsts = {each.task.task_name: each for each in self._documents}
        graders = [self._grading(firsts[name]) for name in sorted(firsts)]
        own = self.settings.model_dump(include=_CHANGE_THE_SCORE)
        return super().identity() | own | {"grader": digest(graders)}

    def _grading(self, document: Document) -> object:
        config = document.task.config
        rules = [config.metric_list, config.filter_list, config.generation_kwargs]
        return [document.metric, document.filter, document.task.VERSION, _named(rules)]


async def _loglikelihood(client: Client, tokens: list[int], start: int) -> tuple[float, bool]:
    """Return the logprob of the tokens from `start` on, and whether each was the likeliest."""
    reply = await complete(client, tokens, 1, echo=True, logprobs=1)
    try:
        given = reply.choice["logprobs"]
        if len(given["token_logprobs"]) <= len(tokens):
            raise LookupError
        logprobs = given["token_logprobs"][start : len(tokens)]
        tops = [max(top.values()) for top in given["top_logprobs"][start : len(tokens)]]
        if math.isfinite(total := sum(logprobs)):
            return total, logprobs == tops
    except (LookupError, TypeError, AttributeError, ValueError):
        pass
    raise client.invalid("sent no logprobs for the prompt, which a multiple-choice task needs")


def _named(rule: Any) -> Any:
    """A function prints with its address, which differs from run to run."""
    if isinstance(rule, dict):
        return {str(key): _named(inner) for key, inner in rule.items()}
    if isinstance(rule, list):
        return [_named(inner) for inner in rule]
    return getattr(rule, "__name__", type(rule).__name__) if callable(rule) else rule
