"""What generated MRCR and the data set share: the settings, the request and the grader."""

from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from kvgate.core import Count, Fraction, Item, Observation, Tokens
from kvgate.core.schema import Seconds
from kvgate.servers import Client, Installation
from kvgate.workloads.base import ScoreSettings, ScoreWorkload
from kvgate.workloads.mrcr.grader import grade_mrcr

DATA_SET = "openai/mrcr"
# An earlier revision had wrong rows.
REVISION = "f4c69fae7cf81f7ca26b9fee34b392a50f6b8a1d"


class MrcrSettings(ScoreSettings):
    data: Annotated[str, Field(min_length=1)] = DATA_SET
    revision: str = REVISION
    needles: Annotated[list[Literal[2, 4, 8]], Field(min_length=1)] = [2]
    lengths: list[Annotated[Tokens, Field(ge=256)]] = []
    edges: list[Annotated[int, Field(ge=0)]] = [8192, 16384, 32768, 65536, 131072, 245760]
    concurrency: list[Count] = [64, 32, 16, 8, 4]
    primed: bool = False
    strip: bool = True
    max_tokens: Tokens = 16384
    timeout: Seconds = 7200
    items: Count = 2400
    margin: Fraction = 0.10
    floor: Annotated[float, Field(gt=0, le=1)] = 0.3

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.data == "generated":
            if not self.lengths:
                raise ValueError("generated MRCR needs 'lengths', such as [8000]")
            return self
        if self.primed:
            raise ValueError("only generated MRCR can be primed. Remove 'primed'")
        if len(self.edges) < 2 or any(low >= high for low, high in pairwise(self.edges)):
            raise ValueError("'edges' must be two or more rising token counts")
        if len(self.concurrency) < len(self.edges) - 1:
            raise ValueError(f"'concurrency' needs a number for each of {len(self.edges) - 1} bins")
        if outside := [n for n in self.lengths if not self.edges[0] < n <= self.edges[-1]]:
            raise ValueError(f"the length {outside[0]} is in no bin. The edges are {self.edges}")
        return self


class MrcrBase(ScoreWorkload[MrcrSettings]):
    """An item's facts are its `prefix`, its prompt's `tokens` and the reply's `max_tokens`."""

    gate = "mrcr"
    Settings = MrcrSettings

    def uses(self, installed: Installation) -> str:
        return "greedy chat completions"

    async def ask(self, client: Client, item: Item, reference: Observation | None) -> Observation:
        primed = {"continue_final_message": True, "add_generation_prompt": False}
        reply = await client.chat(
            item.prompt,
            item.facts["max_tokens"],
            timeout=self.settings.timeout,
            **(primed if self.settings.primed else {}),
        )
        # Request fields can add a little to a template, but only truncation removes much.
        if (reply.prompt_tokens or 0) < 0.9 * item.facts["tokens"]:
            raise client.invalid(
                f"was sent about {item.facts['tokens']:,} prompt tokens, but usage.prompt_tokens "
                f"is {reply.prompt_tokens}. It cut the prompt, or runs another model"
            )
        return item.observed(0.0, reply=reply.text, finish=reply.finish, metrics=reply.token_counts)

    async def grade(self, item: Item, seen: Observation) -> Observation:
        prefix = item.facts["prefix"]
        score = 0.0
        if self.settings.strip or seen.reply.startswith(prefix):
            score = await grade_mrcr(seen.reply, item.answer, prefix)
        return seen.model_copy(update={"value": score})

    def identity(self) -> dict[str, Any]:
        unstripped = "" if self.settings.strip else ", with no white space stripped"
        return super().identity() | {
            "grader": f"difflib ratio after the prefix{unstripped}",
            "max_tokens": self.settings.max_tokens,
        }
