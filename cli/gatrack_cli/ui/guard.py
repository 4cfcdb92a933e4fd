"""Answering only the user's own page: not other users, other sites or their names for loopback.

The page sends the token in a header. A cookie would also go to every other port of this computer,
where another user may be listening. The page's own files hold nothing private, and need no token.
"""

import secrets

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class OwnPageOnly:
    def __init__(self, app: ASGIApp, port: int, token: str) -> None:
        self._app = app
        self._authorization = f"Bearer {token}".encode()
        suffix = "" if port == 80 else f":{port}"
        self._hosts = {f"127.0.0.1{suffix}", f"localhost{suffix}"}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        app = self._app
        if scope["type"] == "http" and not self._is_own(scope):
            app = PlainTextResponse("gatrack ui answers only its own page.", 403)
        elif scope["type"] == "http" and not self._is_allowed(scope):
            message = "Open the whole address that gatrack ui printed, with its token."
            app = PlainTextResponse(message, 401, {"WWW-Authenticate": "Bearer"})
        await app(scope, receive, send_with_headers)

    def _is_allowed(self, scope: Scope) -> bool:
        given = Headers(scope=scope).get("authorization", "").encode()
        is_private = scope["path"].startswith("/api/")
        return not is_private or secrets.compare_digest(given, self._authorization)

    def _is_own(self, scope: Scope) -> bool:
        headers = Headers(scope=scope)
        host, is_read = headers.get("host"), scope["method"] in ("GET", "HEAD")
        own = f"http://{host}"
        # Browsers send no Origin with images and links, but say where those come from. A link to
        # the page itself is harmless.
        site = headers.get("sec-fetch-site", "none")
        is_link = scope["path"] == "/" and headers.get("sec-fetch-dest") == "document"
        return (
            host in self._hosts
            and headers.get("origin", own if is_read else None) == own
            and (site in ("same-origin", "none") or is_link)
        )
