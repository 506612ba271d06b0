"""The chat page. Its four files are served as one, so that it loads nothing else and works with no network."""

import base64
import hashlib
from functools import cache
from importlib.resources import files

from fastapi.responses import HTMLResponse


def page_response() -> HTMLResponse:
    html, policy = _assembled()
    return HTMLResponse(html, headers={"content-security-policy": policy, "cache-control": "no-cache"})


@cache
def _assembled() -> tuple[str, str]:
    """The page, and a policy under which the browser runs only our script and talks only to this server."""
    html, style, markdown, chat = (
        files(__name__).joinpath(name).read_text("utf-8")
        for name in ("index.html", "style.css", "markdown.js", "chat.js")
    )
    script = markdown + chat
    html = html.replace("</style>", f"{style}</style>").replace("</script>", f"{script}</script>")
    policy = (
        f"default-src 'none'; script-src {_hash(script)}; style-src {_hash(style)}; connect-src 'self'; img-src data:; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    )
    return html, policy


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
