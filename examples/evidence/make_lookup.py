"""Write lookup.jsonl: ledgers that reach past the newest tokens, and a question on an early line.

python examples/evidence/make_lookup.py
"""

import json
import random
from pathlib import Path

GOODS = """apples barley candles copper cotton flour honey lamps linen nails olives paper pepper
rope salt silk soap sugar timber wool""".split()  # noqa: SIM905
ROWS = 96


def row(rng):
    goods = rng.sample(GOODS, 14)
    codes = [str(rng.randrange(10_000, 100_000)) for _ in goods]
    asked = rng.randrange(4)
    ledger = "".join(
        f"The code for {good} is {code}.\n" for good, code in zip(goods, codes, strict=True)
    )
    question = f"{ledger}\nAgain:\nThe code for {goods[asked]} is"
    return {"question": question, "answer": codes[asked]}


if __name__ == "__main__":
    rng = random.Random(0)
    lines = [json.dumps(row(rng)) + "\n" for _ in range(ROWS)]
    Path(__file__).with_name("lookup.jsonl").write_text("".join(lines))
