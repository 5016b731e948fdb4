"""A data set of tool calls that even the small model can make, by copying two examples."""

import json
from itertools import product

_CITIES = ("Lima", "Cairo", "Tokyo", "Berlin", "Madrid", "Boston", "Dublin", "Vienna")
_REQUESTS = (
    "Is it raining in {}?",
    "How warm is {} today?",
    "Give me the forecast for {}.",
    "Will it snow in {}?",
    "Do I need a coat in {}?",
    "How windy is it in {}?",
)


def as_json_lines() -> str:
    shown = [("What is the weather in Paris?", "Paris"), ("Is it sunny in Rome?", "Rome")]
    opening = "".join(f"Request: {asked}\nCall: {_call(city)}\n" for asked, city in shown)
    rows = (
        {"prompt": f"{opening}Request: {request.format(city)}\nCall:", "answer": _call(city)}
        for city, request in product(_CITIES, _REQUESTS)
    )
    return "".join(json.dumps(row) + "\n" for row in rows)


def _call(city: str) -> str:
    return json.dumps({"name": "weather", "arguments": {"city": city}})
