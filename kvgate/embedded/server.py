"""The server process: take the port, load the engine, and serve until a signal."""

from __future__ import annotations

import asyncio
import os
import signal
import socket
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TYPE_CHECKING

from kvgate.core import InputError, one_line
from kvgate.embedded.faults import plant
from kvgate.embedded.formats import load_format
from kvgate.embedded.settings import Settings

if TYPE_CHECKING:
    from kvgate.embedded.engine import Engine

_HOST = "127.0.0.1"
_BACKLOG = 1024
# Longer than a client keeps an idle connection, or it could reuse one just as it is closed.
_KEEP_ALIVE_S = 3600


def serve(settings: Settings, port: int) -> None:
    # Python's own Ctrl-C would wait for the worker to finish loading.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    with socket.socket() as listener, ThreadPoolExecutor(1, "engine") as worker:
        # Bind before the slow imports, to fail early; listen only when requests can be answered.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        with _taking(port):
            listener.bind((_HOST, port))
        # Load on the worker: a second thread that used torch would get a second OpenMP pool.
        engine = worker.submit(_load, settings).result()
        with _taking(port):
            listener.listen(_BACKLOG)
        asyncio.run(_run(engine, worker, listener))


def _load(settings: Settings) -> Engine:
    from transformers.utils.logging import disable_progress_bar

    from kvgate.embedded.engine import Engine
    from kvgate.embedded.loading import load_model

    disable_progress_bar()  # type: ignore[no-untyped-call]
    engine = Engine(load_model(settings), load_format(settings.kv), settings)
    if settings.fault is not None:
        plant(settings.fault, engine)
    return engine


async def _run(engine: Engine, worker: Executor, listener: socket.socket) -> None:
    from aiohttp import web

    from kvgate.embedded.routes import make_app

    # There is nothing to save, and an orderly exit would wait for a prefill to end.
    for number in signal.SIGTERM, signal.SIGINT:
        asyncio.get_running_loop().add_signal_handler(number, os._exit, 0)
    runner = web.AppRunner(
        make_app(engine, worker),
        access_log=None,
        handler_cancellation=True,  # this is how a disconnect reaches its job
        keepalive_timeout=_KEEP_ALIVE_S,
    )
    await runner.setup()
    await web.SockSite(runner, listener, backlog=_BACKLOG).start()
    url = f"http://{_HOST}:{listener.getsockname()[1]}"
    print(f"Serving {one_line(engine.served_name)} with {engine.format_name} at {url}", flush=True)
    await asyncio.Event().wait()


@contextmanager
def _taking(port: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot listen on {_HOST}:{port}: {error.strerror}. Choose another --port."
        ) from None
