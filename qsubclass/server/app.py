"""The routes. One thread generates, and takes the requests in turn."""

import asyncio
import json
import threading
import time
import uuid
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import replace
from typing import Any, TypeVar

import torch
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import ClientDisconnect

from qsubclass.generation import upstream
from qsubclass.generation.chat import (
    Answer,
    Decoding,
    PrefixCache,
    complete,
    encode_messages,
    room_after,
)
from qsubclass.server import requests

MOST_BYTES, MOST_WAITING = 4 << 20, 64
R = TypeVar("R", bound=requests.Request)


def make_app(
    model: Any,
    tokenizer: Any,
    name: str,
    defaults: Decoding,
    *,
    system: str | None = None,
    hosts: list[str] | None = None,
) -> FastAPI:
    """`hosts` are the names that it answers to. Without them, a web page could reach loopback."""
    app, worker = FastAPI(openapi_url=None), _Worker(model, tokenizer, name, defaults)
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=hosts)

    @app.exception_handler(HTTPException)
    def refuse(request: Request, error: HTTPException) -> Response:
        return JSONResponse(_error(error.detail, error.status_code), error.status_code)

    @app.get("/v1/models")
    def models() -> Any:
        return {"object": "list", "data": [{"id": name, "object": "model", **worker.origin}]}

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        asked = await _read(request, requests.ChatRequest)
        if not tokenizer.chat_template:
            raise HTTPException(400, f"{name} has no chat template: use /v1/completions")
        messages = [message.plain() for message in asked.messages]
        if system is not None and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        asked.max_tokens = asked.max_completion_tokens or asked.max_tokens
        return await worker.serve(request, asked, lambda: encode_messages(tokenizer, messages))

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        asked = await _read(request, requests.CompletionRequest)
        text = "".join(asked.prompt)
        return await worker.serve(request, asked, lambda: tokenizer(text)["input_ids"])

    return app


def _error(message: str, status: int) -> dict[str, Any]:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": None}}


async def _read(request: Request, form: type[R]) -> R:
    # A web page can send any other type without asking first.
    if not request.headers.get("content-type", "").lower().startswith("application/json"):
        raise HTTPException(415, "the body must have the type application/json")
    body = bytearray()
    try:
        async for piece in request.stream():
            body += piece
            if len(body) > MOST_BYTES:
                raise HTTPException(413, f"the body is larger than {MOST_BYTES >> 20} MiB")
        return form.model_validate_json(body)
    except ClientDisconnect:
        raise HTTPException(400, "the body was cut short") from None
    except ValidationError as error:
        causes = (
            f"{'.'.join(map(str, e['loc'])) or 'body'}: {e['msg']}" for e in error.errors()[:4]
        )
        raise HTTPException(400, "; ".join(causes)) from None


class _Worker:
    """Keeps the last request's cache, so that a conversation's next turn reads only what is new."""

    def __init__(self, model: Any, tokenizer: Any, name: str, defaults: Decoding) -> None:
        self._model, self._tokenizer, self._name, self._defaults = model, tokenizer, name, defaults
        self._cache = PrefixCache(model.config) if upstream.takes_dynamic_cache(model) else None
        self._thread, self._waiting = ThreadPoolExecutor(1), 0
        self.origin = {"created": int(time.time()), "owned_by": "qsubclass"}

    async def serve(
        self, request: Request, asked: Any, encode: Callable[[], list[int]]
    ) -> Response:
        try:
            if not (prompt := await asyncio.to_thread(encode)):
                raise ValueError("the prompt has no tokens")
            room_after(self._model, prompt)
        except ValueError as error:
            raise HTTPException(400, str(error)) from None
        if self._waiting >= MOST_WAITING:
            raise HTTPException(429, f"{MOST_WAITING} requests are waiting already")
        reply = _Reply(self._name, isinstance(asked, requests.ChatRequest))
        pieces = self._pieces(asked, prompt)
        if asked.stream:
            usage = bool(asked.stream_options and asked.stream_options.include_usage)
            return StreamingResponse(reply.events(pieces, usage), media_type="text/event-stream")
        whole = asyncio.ensure_future(reply.whole(pieces))
        hung_up: Any = asyncio.ensure_future(request.receive())
        try:
            await asyncio.wait([whole, hung_up], return_when=asyncio.FIRST_COMPLETED)
            return whole.result() if whole.done() else Response(status_code=499)
        finally:
            whole.cancel()
            hung_up.cancel()

    async def _pieces(self, asked: Any, prompt: list[int]) -> AsyncIterator[Any]:
        """Text as it comes, and last the Answer or an exception. Closing this stops the model."""
        loop, queue, cancelled = asyncio.get_running_loop(), asyncio.Queue[Any](), threading.Event()

        def put(piece: Any) -> None:
            if not cancelled.is_set():
                loop.call_soon_threadsafe(queue.put_nowait, piece)

        def work() -> None:
            try:
                torch.seed() if asked.seed is None else torch.manual_seed(asked.seed)
                how = self._decoding(asked), put if asked.stream else None, self._cache
                put(complete(self._model, self._tokenizer, prompt, *how, cancelled.is_set))
            except Exception as error:
                put(error)

        self._waiting += 1
        future = self._thread.submit(work)
        try:
            while isinstance(piece := await queue.get(), str):
                yield piece
            yield piece
        finally:
            self._waiting -= 1
            future.cancel()
            cancelled.set()

    def _decoding(self, asked: Any) -> Decoding:
        given = {name: getattr(asked, name) for name in ("temperature", "top_p", "top_k")}
        given |= {"max_new_tokens": asked.max_tokens}
        if given["temperature"] is not None and given["temperature"] < 1e-6:
            given["temperature"] = 0
        stop = (asked.stop,) if isinstance(asked.stop, str) else tuple(asked.stop or ())
        return replace(
            self._defaults, stop=stop, **{k: v for k, v in given.items() if v is not None}
        )


class _Reply:
    """One answer, in OpenAI's words."""

    def __init__(self, model: str, is_chat: bool) -> None:
        self._is_chat = is_chat
        prefix = "chatcmpl" if is_chat else "cmpl"
        self._head = {
            "id": f"{prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }

    async def whole(self, pieces: AsyncIterator[Any]) -> Response:
        *_, answer = [piece async for piece in pieces]
        if not isinstance(answer, Answer):
            return JSONResponse(_error(str(answer), 500), 500)
        return JSONResponse(self._body("message", answer.text, answer) | _usage(answer))

    async def events(self, pieces: AsyncIterator[Any], usage: bool) -> AsyncIterator[str]:
        async with aclosing(pieces):  # type: ignore[type-var]
            yield _event(self._body("delta", "", opens=True))
            async for piece in pieces:
                if isinstance(piece, str):
                    yield _event(self._body("delta", piece))
                elif not isinstance(piece, Answer):
                    yield _event(_error(str(piece), 500))
                else:
                    yield _event(last := self._body("delta", "", piece))
                    if usage:
                        yield _event(last | {"choices": []} | _usage(piece))
        yield "data: [DONE]\n\n"

    def _body(
        self, field: str, text: str, answer: Answer | None = None, opens: bool = False
    ) -> Any:
        reason = answer and ("stop" if answer.stop == "end" else "length")
        choice: dict[str, Any] = {"index": 0, "logprobs": None, "finish_reason": reason}
        if not self._is_chat:
            return self._head | {"object": "text_completion", "choices": [choice | {"text": text}]}
        role = {"role": "assistant"} if opens or field == "message" else {}
        kind = "chat.completion" if field == "message" else "chat.completion.chunk"
        return self._head | {
            "object": kind,
            "choices": [choice | {field: role | {"content": text}}],
        }


def _event(body: Any) -> str:
    return f"data: {json.dumps(body)}\n\n"


def _usage(answer: Answer) -> dict[str, Any]:
    counts = {"prompt_tokens": answer.prompt_tokens, "completion_tokens": answer.tokens}
    details = {"prompt_tokens_details": {"cached_tokens": answer.reused_tokens}}
    return {"usage": {**counts, "total_tokens": sum(counts.values()), **details}}
