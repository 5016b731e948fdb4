"""What gates on outside data share: their budget, their floor and the way that a prompt is sent."""

from collections.abc import Sequence
from typing import Any

from kvgate.core import Count, Fraction
from kvgate.servers import Client, Reply
from kvgate.workloads.base import ScoreSettings

MOST_SLICES = 200
_LEAST_FLOOR = 0.2
_HIGHEST_FLOOR = 0.9


class TaskSettings(ScoreSettings):
    items: Count = 2000
    margin: Fraction = 0.05

    def floor_above(self, chance: float) -> float:
        """Unless a floor is set, the reference must have twice the margin to lose."""
        if "floor" in self.model_fields_set:
            return self.floor
        return min(_HIGHEST_FLOOR, max(_LEAST_FLOOR, chance + 2 * self.margin))


async def complete(client: Client, prompt: Sequence[int], max_tokens: int, **body: Any) -> Reply:
    """No prompt is ever cut to fit, and vLLM would cut the reply without saying so."""
    limit = client.attestation.max_context
    if limit and len(prompt) + max_tokens > limit:
        raise client.invalid(
            f"has a context of {limit:,} tokens, and this prompt takes {len(prompt):,} and its "
            f"reply up to {max_tokens:,}. Raise server.max_context, or lower max_tokens"
        )
    return await client.complete(prompt, max_tokens, **body)
