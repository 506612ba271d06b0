"""The routes."""

from collections.abc import Awaitable, Callable
from datetime import UTC, datetime

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from warpsmith.chat.formats import Json
from warpsmith.server.guard import LOCAL_ORIGIN
from warpsmith.server.handler import AppState, RequestHandler, error_response, json_response
from warpsmith.server.log import RequestLog
from warpsmith.server.page import page_response
from warpsmith.server.protocols import ROUTES
from warpsmith.server.protocols.reply import Body
from warpsmith.server.protocols.tokens import Query
from warpsmith.server.request import HttpError


def build_app(state: AppState) -> ASGIApp:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    listing = _listing(state.name, state.model.context)

    def answering(form: type[Body | Query]) -> Callable[[Request], Awaitable[Response]]:
        async def answer(http: Request) -> Response:
            return RequestHandler(state, form, http)

        return answer

    for path, form in ROUTES.items():
        app.post(path)(answering(form))

    @app.get("/v1/models")
    async def models(http: Request) -> Response:
        state.guard.identify(http)
        return json_response(listing)

    @app.get("/v1/models/{name:path}")
    async def model(http: Request) -> Response:
        state.guard.identify(http)
        return json_response(listing["data"][0])  # any name reaches the one model

    @app.get("/tokenizer_info")
    async def tokenizer_info(http: Request) -> Response:
        state.guard.identify(http)
        tokenizer = state.model.tokenizer
        template = tokenizer.templates.get("default")
        return json_response(
            {"eos_token": None, **tokenizer.special_tokens, "chat_template": template and template.text}
        )

    @app.get("/metrics")
    async def metrics(http: Request) -> Response:
        state.guard.identify(http)
        return Response(generate_latest(state.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/")
    async def page() -> Response:
        return page_response()

    @app.get("/health")
    @app.head("/api/hello")  # Claude Code's test of the connection
    async def health() -> Response:
        return json_response({"status": "ok"})

    @app.exception_handler(HttpError)
    async def refused(http: Request, error: HttpError) -> Response:
        return error_response(http, error)

    @app.exception_handler(HTTPException)
    async def unrouted(http: Request, error: HTTPException) -> Response:
        message = f"{http.method} {http.scope['path']:.100} is not a route of this server"
        response = error_response(http, HttpError(error.status_code, message))
        response.headers.update(error.headers or {})
        return response

    return RequestLog(
        CORSMiddleware(app, allow_origin_regex=LOCAL_ORIGIN.pattern, allow_methods=["*"], allow_headers=["*"])
    )


def _listing(name: str, context: int) -> Json:
    """The list of models. Both vendors use its path, so it has the fields of both."""
    now = datetime.now(UTC).replace(microsecond=0)
    openai = {"object": "model", "created": int(now.timestamp()), "owned_by": "warpsmith"}
    anthropic = {"type": "model", "created_at": now.isoformat(), "display_name": name, "lifecycle": "active"}
    entry = {"id": name, **openai, **anthropic, "max_model_len": context}
    return {"object": "list", "data": [entry], "has_more": False, "first_id": name, "last_id": name}
