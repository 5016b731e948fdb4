import math
import random
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from importlib.metadata import version
from statistics import fmean
from typing import Any, Self

from kvgate.core import (
    CellResult,
    CheckResult,
    Item,
    MeasurementError,
    Model,
    NotApplicable,
    Observation,
    Row,
    digest,
)
from kvgate.core.code_digest import code_digest
from kvgate.servers import Client, Installation, Reply
from kvgate.stats.verdict import Verdict
from kvgate.workloads.judges.base import Terms
from kvgate.workloads.judges.slices import FEWEST_IN_SLICE
from kvgate.workloads.lmeval import harness
from kvgate.workloads.lmeval.harness import Document
from kvgate.workloads.lmeval.settings import LmevalSettings
from kvgate.workloads.task_replies import (
    THINK_END,
    THINK_START,
    Thoughts,
    complete,
    generate,
    longest_reply,
)
from kvgate.workloads.tasks import NO_CLEAR_END, TaskWorkload, commonest_share

_FIRST_LIMIT = 256
PROMPT_LOGPROBS = "it scores by prompt logprobs, which may never read the stored cache"
_CHANGE_THE_SCORE = {"max_tokens", "add_bos_token"}
_RULES = (
    "output_type",
    "process_docs",
    "doc_to_text",
    "doc_to_target",
    "doc_to_choice",
    "process_results",
    "metric_list",
)


class Lmeval(TaskWorkload[LmevalSettings]):
    """One task or group of lm-evaluation-harness, asked as its `local-completions` model asks."""

    gate = "lmeval"
    Settings = LmevalSettings

    def __init__(self, settings: LmevalSettings, model: Model, task: str) -> None:
        super().__init__(settings, model, task)
        self._task = task
        self._documents: list[Document] = []
        self._code = ""

    @classmethod
    def cells(cls, settings: LmevalSettings, model: Model) -> Iterable[Self]:
        return [cls(settings, model, task) for task in dict.fromkeys(settings.tasks)]

    def prepare(self, progress: Callable[[str], None]) -> None:
        if not self._documents:
            progress(f"the harness is building {self._task}")
            self._documents = harness.load(self._task, self.settings, self.model)
            self._code = self._code_digest()
            random.Random(f"{self.settings.seed}/{self.name}").shuffle(self._documents)
            self.top_ups = self._find_top_ups()

    def _find_top_ups(self) -> list[int]:
        if not self.slices:
            return []
        counts: Counter[str] = Counter()
        ranks = []
        for rank, part in enumerate(map(self._part, self._documents)):
            counts[part] += 1
            if rank >= self.settings.items and counts[part] <= FEWEST_IN_SLICE:
                ranks.append(rank)
        return ranks

    @property
    def private(self) -> bool:
        if self._documents:
            return self._documents[0].private
        if self.settings.private is None:
            return self.settings.include_path is not None
        return self.settings.private

    @property
    def budget(self) -> int:
        drawn = min(self.settings.items, len(self._documents) or self.settings.items)
        return drawn + len(self.top_ups)

    @property
    def slices(self) -> Sequence[str]:
        parts = sorted(set(map(self._part, self._documents)) - {""})
        return parts if len(parts) > 1 else ()

    def _part(self, document: Document) -> str:
        """Name its task within a group, and its length."""
        names = document.task.task_name, document.length
        return " ".join(name for name in names if name and name != self._task)

    def reference_floor(self) -> float:
        return self.settings.floor_above(self._chance)

    @cached_property
    def _chance(self) -> float:
        guessing = fmean(each.chance for each in self._documents)
        targets = [each.target for each in self._documents[: self.settings.items]]
        return max(guessing, commonest_share(targets))

    @property
    def _is_generated(self) -> bool:
        return all(document.is_generated for document in self._documents)

    def uses(self, installed: Installation) -> str:
        return "greedy completions" if self._is_generated else "prompt logprobs"

    def item(self, index: int) -> Item:
        document = self._documents[self.rank(index)]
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
        self._check_thinking(client)
        metrics = {"doc_id": document.requests[0].doc_id}
        if not document.is_generated:
            choices = zip(item.prompt, item.facts["starts"], strict=True)
            scored = [await _loglikelihood(client, *choice) for choice in choices]
            series = [logprob for logprob, _ in scored]
            best = f"choice {series.index(max(series))}"
            return item.observed(document.score(scored), reply=best, series=series, metrics=metrics)
        asked = zip(item.prompt, document.requests, strict=True)
        replies = [await self._reply(client, prompt, request) for prompt, request in asked]
        is_cut = any(reply.finish == "length" for reply in replies)
        if is_cut and self._set_limit(document.requests[0]) is None:
            score = 0.0
            metrics[NO_CLEAR_END] = 1
        else:
            score = document.score([reply.text for reply in replies])
        return item.observed(
            score, reply=replies[0].text, finish=replies[0].finish, metrics=metrics
        )

    async def _reply(self, client: Client, prompt: list[int], request: Any) -> Reply:
        context, options = request.args[:2]
        until = options.get("until") or []
        stops = [text for text in ([until] if isinstance(until, str) else until) if text]
        thoughts = Thoughts(
            end=self.settings.think_end_token or THINK_END,
            are_expected=bool(self.settings.enable_thinking or self.settings.think_end_token),
            are_open=context.rstrip().endswith(THINK_START),
        )
        limit = self._set_limit(request)
        reply = await generate(client, prompt, limit or _FIRST_LIMIT, stops, thoughts)
        longer = longest_reply(client, reply)
        if limit is None and reply.finish == "length" and longer > _FIRST_LIMIT:
            return await generate(client, prompt, longer, stops, thoughts)
        return reply

    def _set_limit(self, request: Any) -> int | None:
        """Return the length of a reply that the profile or the task sets, if either does."""
        options = request.args[1]
        limit = self.settings.max_tokens or options.get("max_tokens") or options.get("max_gen_toks")
        return int(limit) if limit else None

    def _check_thinking(self, client: Client) -> None:
        """The template is applied here, so a switch that is meant for the server would be lost."""
        switches = client.arm.extra_body.get("chat_template_kwargs") or {}
        wanted = switches.get("enable_thinking")
        is_lost = wanted is not None and self.settings.enable_thinking is None
        if is_lost and self.settings.apply_chat_template:
            raise MeasurementError(
                f"{client.name} sets enable_thinking in its extra_body, which a harness task's "
                f"prompts do not pass through. Set lmeval.enable_thinking = {str(wanted).lower()}."
            )

    def how_to_end_replies(self) -> str:
        return "Set lmeval.max_tokens to the length at which to grade them. The harness's is 256."

    def check_rows(self, rows: Sequence[Row], checks: Sequence[CheckResult], terms: Terms) -> None:
        """A lossy cache that is read moves nearly every logprob. Noise moves only some."""
        same = []
        for row in rows:
            other = row.reference or row.baseline
            if other and row.arm.series:
                same.append(row.arm.series == other.series)
        has_failed = any(check.verdict is Verdict.FAIL for check in checks)
        if has_failed or 2 * sum(same) <= len(same):
            return
        finding = f"both sides gave the very same logprobs on {sum(same)} of {len(same)} documents"
        if terms.reference and terms.formats_differ:
            raise MeasurementError(
                f"{finding}, so {self._task} did not read what differs between their caches. Put "
                "generation tasks, such as gsm8k, in its place in lmeval.tasks."
            )
        if not terms.lossless:
            raise NotApplicable(f"{finding}, which does not show that the stored cache was read")

    def describe(self, result: CellResult, rows: Sequence[Row]) -> None:
        graded = sorted(
            {f"{each.metric} after the filter {each.filter}" for each in self._documents}
        )
        result.notes.append(
            f"the harness's {', '.join(graded)}; it has {len(self._documents):,} documents"
        )
        if not self._is_generated:
            result.by_prompt_logprobs = True
            result.notes.append(PROMPT_LOGPROBS)
        asked = [each.requests[0].args[1] for each in self._documents if each.is_generated]
        if any(each.get("do_sample") or each.get("temperature") for each in asked):
            result.notes.append("the task asks for sampling, and kvgate decodes greedily")

    def identity(self) -> dict[str, Any]:
        firsts = {each.task.task_name: each for each in self._documents}
        graders = [self._grading(firsts[name]) for name in sorted(firsts)]
        own = self.settings.model_dump(include=_CHANGE_THE_SCORE)
        return super().identity() | own | {"grader": digest(graders), "code": self._code}

    def _code_digest(self) -> str:
        """The harness's code counts by its release. A score may read any field of a document."""
        firsts = {each.task.task_name: each for each in self._documents}
        rules = [_rules(firsts[name]) for name in sorted(firsts)]
        documents = digest([each.requests[0].doc for each in self._documents])
        thinking = [self.settings.enable_thinking, self.settings.think_end_token]
        return code_digest(rules, documents, thinking, version("lm_eval"))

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
        total = sum(logprobs)
        if math.isfinite(total):
            return total, logprobs == tops
    except (LookupError, TypeError, AttributeError, ValueError):
        pass
    raise client.invalid("sent no logprobs for the prompt, which a multiple-choice task needs")


def _rules(document: Document) -> list[object]:
    """Return the functions and templates that make a task's scores."""
    task = document.task
    filters = getattr(task, "_filters", [])
    return [
        type(task),
        [getattr(task.config, name) for name in _RULES],
        [each.filters for each in filters if each.name == document.filter],
        getattr(task, "_metric_fn_list", None),
    ]


def _named(rule: Any) -> Any:
    """A function prints with its address, which differs from run to run."""
    if isinstance(rule, dict):
        return {str(key): _named(inner) for key, inner in rule.items()}
    if isinstance(rule, list):
        return [_named(inner) for inner in rule]
    return getattr(rule, "__name__", type(rule).__name__) if callable(rule) else rule
