"""Who may ask, and how much they may send."""

import asyncio
import hmac
import re

from fastapi import Request
from starlette.requests import ClientDisconnect

from warpsmith.server.request import HttpError

BODY_BYTES = 8 * 2**20
BODY_SECONDS = 60

# Editors and desktop clients have schemes of their own. A sandboxed page says "null".
_WEB_ORIGIN = re.compile(r"null|https?://.*")
_LOCAL_ORIGIN = re.compile(r"https?://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?")


def check_caller(http: Request, api_key: str | None) -> None:
    headers = http.headers
    if api_key is None:
        # Loopback is no protection from a page that is open in the user's browser.
        origin = headers.get("origin", "")
        if _WEB_ORIGIN.fullmatch(origin) and not _LOCAL_ORIGIN.fullmatch(origin):
            raise HttpError(403, "a web page may use this server only if it was started with --api-key")
        return
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    offered = (bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    if not any(hmac.compare_digest(key.encode("latin-1"), api_key.encode()) for key in offered):
        message = "the API key is missing or wrong; send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'"
        raise HttpError(401, message, code="invalid_api_key")


async def read_body(http: Request) -> bytes:
    """Refuses a long body as soon as its length is declared or reached."""
    too_large = HttpError(413, f"the body should have at most {BODY_BYTES} bytes")
    if int(http.headers.get("content-length", 0)) > BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in http.stream():
                body += chunk
                if len(body) > BODY_BYTES:
                    raise too_large
    except TimeoutError:
        raise HttpError(408, f"the body should arrive within {BODY_SECONDS} seconds") from None
    except ClientDisconnect:
        raise HttpError(400, "the connection closed before the body was whole") from None
    return bytes(body)
