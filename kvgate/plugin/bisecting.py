"""`--kv-bisect`: the exit codes that `git bisect run` reads. Only a proved loss blames a commit."""

import sys

import pytest

from kvgate.plugin import options

GOOD, BAD, SKIP = 0, 1, 125


def exit_code(config: pytest.Config, usual: object) -> int:
    """A test that is no gate can fail the run, and says nothing of the cache."""
    outcome = config.stash.get(options.VERDICT, None)
    if outcome == "pass" and usual == pytest.ExitCode.OK:
        return GOOD
    return BAD if outcome == "fail" and usual == pytest.ExitCode.TESTS_FAILED else SKIP


def skip(error: BaseException) -> int:
    """pytest's own code for an error is 3 or 4, which git would take for a bad commit."""
    print(f"ERROR: {error}", file=sys.stderr)
    return SKIP
