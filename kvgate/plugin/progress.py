import contextlib
import shutil
import time

import pytest

from kvgate.core import one_line

_LOG_EVERY_S = 20


class Progress:
    """A status line while a cell runs: redrawn on a terminal, and now and then in a log."""

    def __init__(self, config: pytest.Config) -> None:
        self._plugins = config.pluginmanager
        self._last = time.monotonic()
        self._shown = ""
        self._drawn = False

    def __call__(self, status: str) -> None:
        reporter = self._plugins.get_plugin("terminalreporter")
        if reporter is None:
            return
        line = one_line(f"kvgate: {status}")
        now = time.monotonic()
        is_due = now - self._last > _LOG_EVERY_S or not self._shown
        if reporter.isatty() and line != self._shown:
            width = shutil.get_terminal_size().columns - 1
            self._write(f"\r\x1b[K{line[:width]}", after_own_line=self._drawn)
            self._drawn = True
        elif not reporter.isatty() and is_due:
            self._write(f"{line}\n", after_own_line=False)
        else:
            return
        self._last = now
        self._shown = line

    def clear(self) -> None:
        if self._drawn:
            self._write("\r\x1b[K", after_own_line=True)
        self._drawn = False

    def _write(self, text: str, *, after_own_line: bool) -> None:
        capture = self._plugins.get_plugin("capturemanager")
        reporter = self._plugins.get_plugin("terminalreporter")
        assert reporter is not None
        with capture.global_and_fixture_disabled() if capture else contextlib.nullcontext():
            if not after_own_line:
                reporter.ensure_newline()
            reporter.write(text, flush=True)
