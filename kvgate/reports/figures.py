"""The words and figures that every kind of report shares."""

from __future__ import annotations

from collections import Counter

from kvgate.results import CellResult, CheckResult, RunResult
from kvgate.servers.attestation import Attestation
from kvgate.stats.verdict import Verdict

COLUMNS = (
    "cell",
    "arm",
    "reference",
    "values",
    "difference",
    "bound",
    "margin",
    "items",
    "verdict",
)
_LEGENDS = {
    "points": "Scores are in points, arm minus reference.",
    "percent": "Percentages are median ratios, and + is worse.",
    "nats": "Drift is the median document's mean KL, in nats.",
}


def legend(run: RunResult) -> str:
    units = {check.unit for cell in run.cells for check in cell.checks}
    sentences = [text for unit, text in _LEGENDS.items() if unit in units]
    return " ".join([*sentences, "PASS: the whole bound is within the margin."])


def figure(check: CheckResult, value: float | None, digits: int = 1) -> str:
    if value is None:
        return "open"
    if check.unit in ("nats", "count"):
        return f"{value:.3g}"
    if check.unit == "gain":
        return f"{value:.2f}x"
    return f"{round(100 * value, digits) + 0.0:+.{digits}f}" + "%" * (check.unit != "points")


def quantity(value: float, unit: str) -> str:
    if unit == "s" and abs(value) < 10:
        value, unit = 1000 * value, "ms"
    number = f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return f"{number}x" if unit == "x" else f"{number} {unit}".strip()


def values(check: CheckResult) -> str:
    sides = check.arm_value, check.other_value
    shown = [
        f"{100 * value:.1f}" if check.unit == "points" else quantity(value, check.value_unit)
        for value in sides
        if value is not None
    ]
    return " vs ".join(shown) or "-"


def bound(check: CheckResult) -> str:
    if not check.sampled:
        return "-"
    # An early stop leaves a bound just past its margin, where one digit would show them equal.
    ends = [
        figure(check, end, 2 if figure(check, end) == margin(check) else 1)
        for end in (check.lower, check.upper)
    ]
    return f"[{', '.join(ends)}]"


def margin(check: CheckResult) -> str:
    if check.unit == "bias":
        return f"±{check.margin:.1%}"
    return figure(check, -check.margin if check.unit == "points" else check.margin)


def against(cell: CellResult, check: CheckResult) -> str:
    label = {"effect": cell.effect, "absolute": "time"}.get(check.name)
    if check.name == "regression" and check.value_unit == "x":
        label = "ratio"
    return check.against + (f" ({label})" if label else "")


def _title(cell: CellResult, check: CheckResult) -> str:
    if check.slice:
        return f"  {check.slice}"
    several = len({other.metric for other in cell.checks}) > 1
    return f"{cell.cell} {check.metric}" if several and check.metric else cell.cell


def verdict_word(cell: CellResult, check: CheckResult | None = None) -> str:
    verdict = check.verdict if check else cell.verdict
    if check and check.slice:
        return "FAIL (alarm)" if verdict is Verdict.FAIL else "no alarm"
    return verdict.name + (" (waived)" if cell.is_waived and verdict is not Verdict.PASS else "")


def table_rows(cell: CellResult) -> list[list[str]]:
    if not cell.checks:
        return [[cell.cell, cell.arm, cell.reference, *"----", str(cell.items), verdict_word(cell)]]
    return [
        [
            _title(cell, check),
            cell.arm,
            against(cell, check),
            values(check),
            figure(check, check.difference),
            bound(check),
            margin(check),
            str(check.items),
            verdict_word(cell, check),
        ]
        for check in cell.checks
    ]


def finding(check: CheckResult) -> str:
    """Say in a sentence what a check that did not pass has proved."""
    where = ", ".join(
        filter(None, [f"{check.name} against {check.against}", check.metric, check.slice])
    )
    change = figure(check, check.difference)
    if not check.sampled:
        sides = f" ({values(check)})" if check.arm_value is not None else ""
        return f"{where}: {change}{sides}, where the limit is {margin(check)}."
    seen = f"{change}{' points' * (check.unit == 'points')} on {check.items} items"
    if check.verdict is Verdict.FAIL:
        least = figure(check, check.upper if check.unit == "points" else check.lower)
        proof = f"It is proved to be {least} or worse, beyond the margin of {margin(check)}."
        return f"{where}: {seen}. {proof}"
    if check.starts > 1 and check.difference > check.margin:
        more = f"It is slower than allowed, but {check.starts} starts are too few to prove a FAIL."
    elif check.starts > 1:
        more = f"More than {check.starts} starts of each arm could settle it (timing_starts)."
    elif check.needed:
        more = f"About {check.needed:,} items would settle it (--kv-items)."
    else:
        more = "It lies so near the margin that no budget is likely to settle it."
    return (
        f"{where}: {seen}. It is proved to lie in {bound(check)}, which does not clear the "
        f"margin of {margin(check)}. {more}"
    )


def describe_server(found: Attestation) -> str:
    capacity = found.kv_capacity_tokens
    parts = [
        f"{found.engine} {found.version or ''}".strip(),
        f"model {found.model or 'unverified'}",
        f"KV dtype {found.kv_dtype or 'unverified'}{_origin(found)}",
        f"backend {found.backend or 'unverified'}",
        f"KV capacity {f'{capacity:,} tokens' if capacity else 'unverified'}",
    ]
    if found.bytes_per_token:
        parts.append(f"{found.bytes_per_token:,.0f} bytes a token")
    if found.commit:
        parts.append(f"commit {found.commit[:12]} ({'dirty' if found.dirty else 'clean'})")
    else:
        parts.append(f"source {found.source or 'unverified'}")
    return ", ".join(parts)


def _origin(found: Attestation) -> str:
    if found.kv_plugin:
        return f" (from the plugin {found.kv_plugin})"
    if found.kv_built_in is None:
        return ""
    return " (built in)" if found.kv_built_in else " (not among the built-in ones)"


def notes(run: RunResult) -> list[str]:
    """Return each note once, with the cells that it is about unless it is about all."""
    cells: dict[str, list[str]] = {}
    for cell in run.cells:
        waiver = [f"WAIVED on {cell.arm}: {cell.waived}"] if cell.waived else []
        for note in waiver + cell.notes:
            cells.setdefault(note, []).append(cell.cell)
    every = {cell.cell for cell in run.cells}
    return run.notes + [
        note
        if len(every) > 1 and set(names) == every
        else f"{', '.join(dict.fromkeys(names))}: {note}"
        for note, names in cells.items()
    ]


def tally(run: RunResult) -> str:
    counts = Counter(verdict_word(cell) for cell in run.cells)
    return ", ".join(f"{count} {word}" for word, count in counts.items()) or "no cells"


def subject(profile: str, engine: str, model: str) -> str:
    return f"profile {profile}, engine {engine}, model {model}"
