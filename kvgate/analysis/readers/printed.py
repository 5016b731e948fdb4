"""Lists as pandas and numpy print them into a CSV cell."""

import ast
import re
import warnings

_STRING = re.compile(r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\"""")
_LIST = re.compile(rf"\[\s*+(?:(?:{_STRING.pattern})[\s,]*+)*+\]")


def printed_texts(value: object) -> list[str] | None:
    """Read ['a' 'b'], with or without commas."""
    if isinstance(value, str) and _LIST.fullmatch(value):
        return [_unquoted(text) for text in _STRING.findall(value)]
    return None


def _unquoted(literal: str) -> str:
    if "\\" not in literal:
        return literal[1:-1]
    with warnings.catch_warnings(action="ignore"):
        try:
            return str(ast.literal_eval(literal))
        except (SyntaxError, ValueError):
            return literal[1:-1]
