"""The base of every validated table, and its errors in the user's terms."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from kvgate.core.errors import InputError, suggest

NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_.+-]{0,99}$"
Name = Annotated[str, Field(pattern=NAME_PATTERN)]
Fraction = Annotated[float, Field(gt=0, lt=1)]
Count = Annotated[int, Field(gt=0, le=1_000_000)]
Tokens = Annotated[int, Field(gt=0, le=16_000_000)]
Seconds = Annotated[float, Field(gt=0, le=604_800)]


class Table(BaseModel):
    """A table that a person writes: an unknown key or a wrong type is an error."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False, defer_build=True
    )


class Record(BaseModel):
    """Data that kvgate stores. A field from a later release is ignored."""

    model_config = ConfigDict(defer_build=True)


M = TypeVar("M", bound=BaseModel)


def validate(
    model: type[M], data: Mapping[str, Any], where: str, at: str = "", also: Iterable[str] = ()
) -> M:
    """Validate the table at key `at` of the file `where`; `also` are more keys to suggest."""
    try:
        return model.model_validate(data)
    except ValidationError as error:
        # A mistyped key also shows as a missing one, and the typo is the better message.
        problem = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
    place = problem["loc"]
    field = ".".join(str(part) for part in (at, *place) if part != "")
    if problem["type"] == "extra_forbidden":
        known = [*_keys(model, place[:-1]), *(also if len(place) == 1 else ())]
        raise InputError(f"{where}: unknown key {field!r}. {suggest(str(place[-1]), known)}")
    if problem["type"] == "missing":
        raise InputError(f"{where}: the key {field!r} is missing. Add it.")
    message = problem["msg"].removeprefix("Value error, ").replace("Input should", "should")
    if isinstance(problem["input"], int | float):
        message += f", not {problem['input']}"
    if problem["type"] == "less_than":
        message += ". Write a fraction: 5 points is 0.05"
    raise InputError(f"{where}: {field or 'the table'}: {message.rstrip('.')}.")


def _keys(model: type[BaseModel], place: tuple[int | str, ...]) -> list[str]:
    for part in place:
        if isinstance(part, str) and part in model.model_fields:
            annotation = model.model_fields[part].annotation
            for inner in (annotation, *get_args(annotation)):
                if isinstance(inner, type) and issubclass(inner, BaseModel):
                    model = inner
    return list(model.model_fields)
