"""Results as plain text."""

from kvgate.core import RunResult, one_line, table
from kvgate.reports import figures


def summary(run: RunResult) -> str:
    lines = []
    if run.cells:
        rows = [row for cell in run.cells for row in figures.table_rows(cell)]
        lines += [table(figures.COLUMNS, rows), figures.legend(run)]
    for cell in run.cells:
        if cell.figures:
            indented = [[f"  {name}", *rest] for name, *rest in figures.figure_rows(cell)]
            lines.append(table([f"{cell.cell} on {cell.arm}", "", ""], indented))
    servers = [
        f"{name}: {figures.describe_server(found)}"
        for cell in run.cells
        for name, found in cell.servers.items()
    ]
    errors = [
        f"ERROR in {cell.cell} on {cell.arm}: {cell.error.splitlines()[0]}"
        for cell in run.cells
        if cell.error
    ]
    errors += [f"ERROR: {run.error}"] if run.error else []
    lines += map(one_line, [*dict.fromkeys(servers), *figures.notes(run), *errors])
    return "\n".join(lines)


def last_line(run: RunResult) -> str:
    subject = figures.subject(run.profile, run.engine, run.model)
    return one_line(f"kvgate: {run.verdict.name} ({figures.tally(run)}): {subject}")
