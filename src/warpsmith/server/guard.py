"""Who may ask, and how much they may send."""

import asyncio
import hmac
import re
import socket
from collections.abc import Sequence

from fastapi import Request
from starlette.requests import ClientDisconnect

from warpsmith.server.request import HttpError

BODY_BYTES = 8 * 2**20
BODY_SECONDS = 60

# Editors and desktop clients have schemes of their own. A sandboxed page says "null".
_WEB_ORIGIN = re.compile(r"null|https?://.*")
LOCAL_ORIGIN = re.compile(r"https?://(([\w-]+\.)*localhost|127\.0\.0\.1|\[::1\])(:\d+)?")
# Addresses, and names that no stranger can point at this machine.
_LOCAL_HOST = r"([\d.]*|\[.*\]|(.*\.)?localhost\.?|host\.(docker|containers)\.internal|{own_name})(:\d*)?"


class Guard:
    def __init__(self, api_keys: Sequence[str], *, loopback: bool) -> None:
        self._keys = [key.encode() for key in api_keys]
        self._local_host = re.compile(_LOCAL_HOST.format(own_name=re.escape(socket.gethostname())), re.IGNORECASE)
        self._loopback = loopback

    def identify(self, http: Request) -> int:
        """The number of the caller's key, which is 0 for everyone if there are no keys."""
        headers = http.headers
        if not self._keys:
            self._refuse_web_pages(headers.get("origin", ""), headers.get("host", ""))
            return 0
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        for offered in (bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            for number, key in enumerate(self._keys):
                if hmac.compare_digest(offered.encode("latin-1"), key):
                    return number
        message = "the API key is missing or wrong; send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'"
        raise HttpError(401, message, code="invalid_api_key")

    def _refuse_web_pages(self, origin: str, host: str) -> None:
        """Refuses pages in the user's browser, which can reach loopback. After DNS rebinding only Host shows them."""
        is_local = self._local_host.fullmatch(host) is not None
        is_our_page = is_local and origin == f"http://{host}"
        if _WEB_ORIGIN.fullmatch(origin) and not (LOCAL_ORIGIN.fullmatch(origin) or is_our_page):
            raise HttpError(403, "a web page may use this server only if it was started with --api-key")
        if self._loopback and not is_local:
            raise HttpError(403, f"Host is {host!r:.100}; use localhost, or start the server with --api-key")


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
