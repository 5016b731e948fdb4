"""Comparisons that the steps share. Each records a figure and, if it fails, a problem."""

import math

import numpy as np

from kvgate.embedded.identities.backend import Floats
from kvgate.embedded.identities.result import StepResult

_EPSILON = {"float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}


def tolerance(expected: Floats, dtype: str) -> float:
    """How far rounding alone can move an array, which scales with its largest number.

    Each layer rounds its results to the dtype, and long sums run in float32 in an order that
    depends on the number of tokens.
    """
    return (8 * _EPSILON[dtype] + 256 * _EPSILON["float32"]) * float(np.abs(expected).max())


def largest_difference(one: Floats, other: Floats) -> float:
    """Infinite for other shapes and for NaN, so that neither can pass a comparison."""
    if one.shape != other.shape:
        return math.inf
    difference = float(np.abs(one - other).max())
    return math.inf if math.isnan(difference) else difference


def same_logits(result: StepResult, what: str, found: Floats, expected: Floats, dtype: str) -> None:
    difference, limit = largest_difference(found, expected), tolerance(expected, dtype)
    if not math.isfinite(difference + limit):
        result.problems.append(f"{what}: the logits are not finite.")
        return
    result.show(f"{what}: largest difference", difference, "logits")
    result.require(
        difference <= limit,
        f"{what}: logits differ by {difference:.3g}, and the {dtype} tolerance is {limit:.3g}.",
    )
    lead = float(expected.max() - expected[found.argmax()])
    result.require(
        lead <= limit,
        f"{what}: the top token changed from {expected.argmax()} to {found.argmax()}, "
        f"though it led by {lead:.3g} and a tie is within {limit:.3g}.",
    )


def same_states(
    result: StepResult, what: str, found: list[Floats], expected: list[Floats], dtype: str | None
) -> None:
    """With no `dtype` they must be equal bit for bit."""
    for index, (one, other) in enumerate(zip(found, expected, strict=True)):
        difference, limit = largest_difference(one, other), tolerance(other, dtype) if dtype else 0
        if not difference <= limit:
            part = f"the {'values' if index % 2 else 'keys'} of layer {index // 2}"
            how = f"differ by {difference:.3g}, and the tolerance is {limit:.3g}"
            if one.shape != other.shape:
                how = f"have the shape {one.shape}, not {other.shape}"
            result.problems.append(f"{what}: {part} {how}.")
            return


def same_bytes(result: StepResult, what: str, held: int, formula: int) -> None:
    result.show(f"{what}: size", held, "bytes")
    result.require(
        held == formula, f"{what}: holds {held:,} bytes, and the formula gives exactly {formula:,}."
    )
