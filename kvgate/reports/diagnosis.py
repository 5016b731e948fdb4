"""A diagnosis in plain sentences."""

import textwrap

from kvgate.core import one_line, printable
from kvgate.core.diagnosis import Diagnosis
from kvgate.reports import figures

_WIDTH = 96


def title(found: Diagnosis) -> str:
    return f"{found.arm} against {found.reference}"


def ending(found: Diagnosis) -> str | None:
    if not found.finished:
        return "The diagnosis did not finish. The above is what it had learned."
    if not found.found:
        return (
            "Nothing was found. If the red cell is longer, name its length with --kv-lengths. If "
            "it is red against its baseline, name a good build with --kv-ref, or use --kv-bisect."
        )
    return None


def remedy_title(found: Diagnosis) -> str:
    is_final = found.remedy and found.remedy.finished
    return "The remedy" if is_final else "The best set so far, which has not been confirmed"


def render_diagnosis(found: Diagnosis) -> str:
    subject = figures.subject(found.profile, found.engine, found.model)
    lines = [one_line(f"{title(found)}: {subject}"), ""]
    for finding in found.findings:
        lines.append(one_line(finding.sentence))
        evidence = textwrap.fill(one_line(finding.evidence), _WIDTH, break_on_hyphens=False)
        lines.append(textwrap.indent(evidence, "    "))
    if remedy := found.remedy:
        lines += ["", f"{remedy_title(found)}, as a flag and as an arm for the profile:", ""]
        lines += [one_line(remedy.flag), "", printable(remedy.arm)]
    if last := ending(found):
        lines += ["", textwrap.fill(last, _WIDTH, break_on_hyphens=False)]
    return "\n".join(lines)
