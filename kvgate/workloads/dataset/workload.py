import inspect
import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field

from kvgate.core import (
    CellResult,
    InputError,
    Item,
    KvgateError,
    Model,
    Observation,
    Row,
    Tokens,
    digest,
    one_line,
    redact,
)
from kvgate.core.graders import GRADERS, Grader, grader_named, own_function
from kvgate.profiles.gates import NamedSettings
from kvgate.servers import Client, Installation, Reply
from kvgate.servers.engines.base import expand
from kvgate.workloads.base import ScoreWorkload
from kvgate.workloads.dataset.cases import Case, Columns, Sample, sample
from kvgate.workloads.tasks import TaskSettings, complete

_CHAT_TOKENS = 512
# A raw completion has no end of its own, so it gets its answer's tokens and this many more.
_SPARE_TOKENS = 32
_SPARE_IF_EXACT = 8
_Text = Annotated[str, Field(min_length=1)]


class DatasetSettings(TaskSettings, NamedSettings):
    path: _Text
    prompt: _Text = "prompt"
    answer: _Text = "answer"
    slice: _Text | None = None
    tools: _Text | None = None
    grader: _Text = "exact"
    grader_folder: str = "."
    chat: bool = False
    max_tokens: Tokens | None = None
    stop: list[_Text] | None = None


class Dataset(ScoreWorkload[DatasetSettings]):
    """One file of prompts and answers, read in a seeded shuffle."""

    gate = "dataset"
    Settings = DatasetSettings
    _sample: Sample | None = None

    @classmethod
    def cells(cls, settings: DatasetSettings, model: Model) -> Iterable[Self]:
        return [cls(settings, model, settings.name)]

    def check_inputs(self) -> None:
        try:
            self._read()
        except KvgateError as error:
            raise InputError(f"dataset.{self.settings.name}: {error}") from None

    def _read(self) -> None:
        settings = self.settings
        grade = self._grader
        path = Path(expand(settings.path, "its path"))
        columns = Columns(settings.prompt, settings.answer, settings.slice, settings.tools)
        stamp = (path.stat().st_mtime_ns, path.stat().st_size) if path.exists() else None
        self._sample = sample(path, columns, settings.seed, settings.items, stamp)
        for case in self._sample.cases:
            try:
                answers = self._answers(case)
                if self._kind in GRADERS:
                    grade("", answers)
            except ValueError as error:
                raise InputError(
                    f"{one_line(str(path))}, {case.where}: the answer {error}. Correct it, or "
                    f"choose another grader than {settings.grader}."
                ) from None

    @cached_property
    def _grader(self) -> Grader:
        return grader_named(self.settings.grader, self.settings.grader_folder)

    @property
    def _kind(self) -> str:
        return self.settings.grader.lower()

    @property
    def budget(self) -> int:
        return len(self._sample.cases) if self._sample else self.settings.items

    @property
    def slices(self) -> Sequence[str]:
        return self._sample.slices if self._sample else ()

    def reference_floor(self) -> float:
        return self.settings.floor_above(0)

    def uses(self, installed: Installation) -> str:
        is_chat = isinstance(self.item(0).prompt[0], dict)
        return f"greedy {'chat ' * is_chat}completions"

    def _answers(self, case: Case) -> list[str]:
        """A list holds the answers that are accepted, or the calls that are all expected."""
        is_list = isinstance(case.answer, list) and self._kind != "tool_call"
        answers = [_as_text(each) for each in (case.answer if is_list else [case.answer])]
        if not all(answer.strip() for answer in answers):
            raise ValueError("is empty")
        return answers

    def item(self, index: int) -> Item:
        assert self._sample is not None
        case = self._sample.cases[index]
        answers = self._answers(case)
        prompt: list[Any]
        usual = _CHAT_TOKENS
        if isinstance(case.prompt, list):
            prompt = case.prompt
        elif self.settings.chat or case.tools:
            prompt = [{"role": "user", "content": case.prompt}]
        else:
            prompt = self.model.encode(case.prompt)
            spare = _SPARE_IF_EXACT if self._kind == "exact" else _SPARE_TOKENS
            usual = max(len(self.model.encode(answer)) for answer in answers) + spare
        facts = {"case": case, "answers": answers, "max_tokens": self.settings.max_tokens or usual}
        return Item(self.item_id(index), prompt, " | ".join(answers), case.slice, facts)

    async def ask(self, client: Client, item: Item, reference: Observation | None) -> Observation:
        case, answers, max_tokens = (item.facts[key] for key in ("case", "answers", "max_tokens"))
        body = {"stop": self.settings.stop, "tools": case.tools}
        body = {name: value for name, value in body.items() if value}
        is_chat = isinstance(item.prompt[0], dict)
        if is_chat:
            reply = await client.chat(item.prompt, max_tokens, **body)
        else:
            reply = await complete(client, item.prompt, max_tokens, **body)
        text = graded = reply.text
        if case.tools and self._kind == "tool_call":
            graded = _calls_made(reply)  # a call that the server could not parse is a broken one
            text = graded or text
        elif not is_chat and self._reads_one_line(answers):
            graded = text.lstrip().partition("\n")[0]
        has_an_end = is_chat or self.settings.stop
        finish = reply.finish if has_an_end else None
        return item.observed(self._grader(graded, answers), reply=text, finish=finish)

    def _reads_one_line(self, answers: Sequence[str]) -> bool:
        """A model that has answered a raw prompt goes on to make up the next question."""
        if self.settings.stop is not None or self._kind not in ("exact", "number", "tool_call"):
            return False
        return not any("\n" in answer.strip() for answer in answers)

    def describe(self, result: CellResult, rows: Sequence[Row]) -> None:
        assert self._sample is not None
        if self.budget < min(self._sample.rows, self.settings.items):
            result.notes.append(
                f"{self._sample.rows:,} rows hold {self.budget:,} distinct prompts, and each "
                "counts once"
            )

    def identity(self) -> dict[str, Any]:
        assert self._sample is not None
        settings = self.settings
        identity = super().identity() | settings.model_dump(
            include={"grader", "max_tokens", "stop"}
        )
        if self._kind not in GRADERS:
            with suppress(OSError, TypeError):
                source = inspect.getsource(own_function(settings.grader, settings.grader_folder))
                identity["grader's source"] = digest(source.split())
        if settings.tools:
            identity["tools"] = digest([case.tools for case in self._sample.cases[:3]])
        return identity


def _as_text(answer: object) -> str:
    """A trip through a data frame turns 7 into 7.0."""
    if isinstance(answer, float) and answer.is_integer():
        answer = int(answer)
    if isinstance(answer, dict | list):
        return json.dumps(answer, default=str)
    return "" if answer is None else str(answer)


def _calls_made(reply: Reply) -> str:
    calls = reply.choice.get("message", {}).get("tool_calls")
    return redact(json.dumps(calls)) if calls else ""
