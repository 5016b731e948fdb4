"""An invented memo, and the prompts that ask about it."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Memo:
    opening: str
    fact: str
    """The one sentence with the answer. It lies in the first half, which a recent window drops."""
    rest: str
    question: str
    lead: str
    """The reply's first words, given to the model so that the answer comes at once."""
    answer: str


# Over 256 tokens, so that the evicting formats evict and KIVI packs most of it.
MEMO = Memo(
    opening="Memo to the staff of Orvane Point field station. The old gate code was 2953. ",
    fact="It was revised on Monday, and the new gate code is 7418. ",
    rest=(
        "The station is led by Ilse Marrowby, who came from the Tessel Bank survey last spring. "
        "Her deputy is Corin Vashti. The supply boat is called the Grey Petrel, and it calls "
        "every second Thursday if the wind allows. Fuel is kept in the blue shed behind the "
        "radio mast. The weather log is signed at dawn and at dusk by whoever has the early "
        "watch. This season we count the burrows of the lantern tern on the north slope, and "
        "nobody may walk there after dark. Samples go in the cold room, on the shelf marked with "
        "a green ribbon. The cook, Bram Oddery, asks that boots be left in the porch. The water "
        "still is cleaned on Saturdays, so fill your flask the night before. Letters for the "
        "mainland go in the tin box beside the stove. The spare generator is named Hazel, and "
        "only the deputy may start it. Visitors from the Quillon Institute arrive in autumn and "
        "will sleep in the loft over the boathouse. Please return all library books to the "
        "chart room before then, and report any leak in the roof to the carpenter, Nessa Thrale. "
        "The tide tables hang by the east door, next to the key of the signal locker."
    ),
    question="What is the new gate code?",
    lead="The new gate code is",
    answer="7418",
)


@dataclass(frozen=True)
class Prompts:
    prefix: list[int]
    """The longest opening that the chat has both with and without the question."""
    question: list[int]
    bare: list[int]
    """The chat with the question and no memo."""
    fact: range
    """Positions in `prefix`."""


def build_prompts(memo: Memo, tokenizer: Any) -> Prompts:
    def chat(text: str) -> list[int]:
        templated = bool(tokenizer.chat_template)
        if templated:
            text = tokenizer.apply_chat_template(
                [{"role": "user", "content": text}],
                tokenize=False,
                add_generation_prompt=True,
                enable_thinking=False,
            )
        else:
            text += "\n"
        return list(tokenizer.encode(text + memo.lead, add_special_tokens=not templated))

    document = memo.opening + memo.fact + memo.rest
    full = chat(f"{document}\n\n{memo.question}")

    def shared(text: str) -> int:
        pairs = zip(full, chat(text), strict=False)
        return next(index for index, (one, other) in enumerate(pairs) if one != other)

    cut = shared(document)
    fact = range(shared(memo.opening), shared(memo.opening + memo.fact))
    return Prompts(full[:cut], full[cut:], chat(memo.question), fact)
