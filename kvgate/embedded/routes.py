"""The HTTP routes. The engine runs on `worker`, one thread, so requests are served in order."""

import asyncio
import json
import logging
from collections.abc import AsyncGenerator
from concurrent.futures import Executor
from contextlib import aclosing, suppress
from functools import partial
from typing import TypeVar

from aiohttp import web
from aiohttp.typedefs import Handler

from kvgate.core.version import __version__
from kvgate.embedded.bodies import ApiError, Body, ChatBody, CompletionBody
from kvgate.embedded.detokenizer import token_text
from kvgate.embedded.engine import Engine
from kvgate.embedded.generation import Job, Step
from kvgate.embedded.replies import ChatReply, CompletionReply, Json, Reply, error_body

_MAX_BODY = 64 * 2**20
_log = logging.getLogger(__name__)
_BodyT = TypeVar("_BodyT", bound=Body)


def make_app(engine: Engine, worker: Executor) -> web.Application:
    routes = Routes(engine, worker)
    app = web.Application(client_max_size=_MAX_BODY, middlewares=[_errors_as_json])
    app.router.add_get("/health", routes.health)
    app.router.add_get("/version", routes.version)
    app.router.add_get("/v1/models", routes.models)
    app.router.add_get("/kvgate/info", routes.info)
    app.router.add_post("/v1/completions", routes.completions)
    app.router.add_post("/v1/chat/completions", routes.chat)
    return app


class Routes:
    def __init__(self, engine: Engine, worker: Executor) -> None:
        self._engine = engine
        self._worker = worker

    async def health(self, request: web.Request) -> web.Response:
        return web.Response()

    async def version(self, request: web.Request) -> web.Response:
        return web.json_response({"version": __version__})

    async def info(self, request: web.Request) -> web.Response:
        return web.json_response(self._engine.info())

    async def models(self, request: web.Request) -> web.Response:
        card = {
            "id": self._engine.served_name,
            "object": "model",
            "created": 0,
            "owned_by": "kvgate",
            "root": self._engine.settings.model,
            "max_model_len": self._engine.model.max_context,
        }
        return web.json_response({"object": "list", "data": [card]})

    async def completions(self, request: web.Request) -> web.StreamResponse:
        body = await self._read(request, CompletionBody)
        job = body.job(self._engine.model)
        as_text = partial(token_text, self._engine.model.tokenizer)
        reply = CompletionReply(
            self._engine.served_name,
            job,
            token_ids=bool(body.return_token_ids),
            label="token_id:{}".format if body.return_tokens_as_token_ids else as_text,
        )
        return await self._answer(request, body, job, reply)

    async def chat(self, request: web.Request) -> web.StreamResponse:
        body = await self._read(request, ChatBody)
        job = body.job(self._engine.model)
        reply = ChatReply(self._engine.served_name, job, token_ids=bool(body.return_token_ids))
        return await self._answer(request, body, job, reply)

    async def _read(self, request: web.Request, kind: type[_BodyT]) -> _BodyT:
        body = kind.parse(await request.read())
        served = self._engine.served_name
        if body.model not in (None, served):
            message = f"The model {body.model!r} does not exist. This server has {served!r}."
            raise ApiError(message, "model", 404)
        return body

    async def _answer(
        self, request: web.Request, body: Body, job: Job, reply: Reply
    ) -> web.StreamResponse:
        async with aclosing(self._steps(job)) as steps:
            if body.stream:
                usage = bool(body.stream_options and body.stream_options.include_usage)
                return await _stream(request, steps, reply, usage=usage)
            done = [step async for step in steps]
        assert done[-1].ending
        return web.json_response(reply.whole(done, done[-1].ending))

    async def _steps(self, job: Job) -> AsyncGenerator[Step]:
        """Yield the job's steps up to its ending. Closing this aborts the job."""
        loop = asyncio.get_running_loop()
        queue: asyncio.Queue[Step | Exception] = asyncio.Queue()
        steps = self._engine.generate(job)  # lazy: only the worker runs it

        def work() -> None:
            try:
                for step in steps:
                    loop.call_soon_threadsafe(queue.put_nowait, step)
            except Exception as error:
                loop.call_soon_threadsafe(queue.put_nowait, error)

        self._worker.submit(work)
        try:
            while True:
                item = await queue.get()
                if isinstance(item, Exception):
                    raise item
                yield item
                if item.ending:
                    return
        finally:
            job.aborted.set()


async def _stream(
    request: web.Request, steps: AsyncGenerator[Step], reply: Reply, *, usage: bool
) -> web.StreamResponse:
    response = web.StreamResponse(
        headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
    )

    async def send(frame: Json) -> None:
        await response.write(f"data: {json.dumps(frame)}\n\n".encode())

    with suppress(ConnectionError):  # the client has left, so there is nobody to tell
        await response.prepare(request)
        try:
            async for step in steps:
                await send(reply.frame(step))
                if step.ending and usage:
                    await send(reply.usage_frame(step.ending))
        except ConnectionError:
            raise
        except Exception as error:
            await send(_failure(error))
        await response.write_eof(b"data: [DONE]\n\n")
    return response


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except ApiError as error:
        body = error_body(str(error), error.status, error.param)
    except web.HTTPException as error:
        body = error_body(error.text or error.reason, error.status)
    except Exception as error:
        body = _failure(error)
    return web.json_response(body, status=body["error"]["code"])


def _failure(error: Exception) -> Json:
    _log.error("A request failed.", exc_info=error)
    return error_body(f"{type(error).__name__}: {error}", 500)
