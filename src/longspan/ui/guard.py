"""What a request must pass before Gradio sees it. Whoever can use the page can run code as the server's user."""

import base64
import re
import secrets
from dataclasses import dataclass

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from longspan.addresses import is_loopback

# All that the page uses. Gradio also has routes that hand out files, fetch URLs and call components' methods.
_ROUTES = re.compile(
    r"/(|config|theme\.css|favicon\.ico|manifest\.json|(assets|static|svelte)/.+)"
    r"|/gradio_api/(info|app_id|run/\w+|queue/join|queue/data|heartbeat/\w+|upload|upload_progress|cancel|reset)"
)
# The browser loads nothing from another host, and no other site may frame the page. Gradio needs inline code and eval.
_POLICY = "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:; frame-ancestors 'none'"


@dataclass
class Guard:
    app: ASGIApp
    login: str | None  # USER:PASSWORD

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)["Content-Security-Policy"] = _POLICY
            await send(message)

        refusal = None if scope["type"] == "lifespan" else self._refusal(scope["path"], Headers(scope=scope))
        await (refusal or self.app)(scope, receive, send_with_policy)

    def _refusal(self, path: str, headers: Headers) -> Response | None:
        host = headers.get("host", "")
        # Gradio's own check trusts every port of localhost, and every origin once the host is another.
        if headers.get("origin") not in (None, f"http://{host}", f"https://{host}"):
            return PlainTextResponse("Requests from other sites are refused.", 403)
        if self.login:
            expected = b"Basic " + base64.b64encode(self.login.encode())
            if not secrets.compare_digest(headers.get("authorization", "").encode(), expected):
                challenge = {"WWW-Authenticate": 'Basic realm="longspan", charset="UTF-8"'}
                return PlainTextResponse("Log in with the user and password of --login.", 401, challenge)
        # A site that points its own name at 127.0.0.1 would count as the same origin.
        elif not is_loopback(re.sub(r":[0-9]+$", "", host).strip("[]")):
            return PlainTextResponse("Open this page as localhost, or start the server with --login.", 403)
        return None if _ROUTES.fullmatch(path) else PlainTextResponse("Not found.", 404)
