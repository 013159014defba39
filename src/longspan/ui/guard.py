"""Access control in front of Gradio. Whoever can use the page can run code as the server's user."""

import base64
import re
import secrets
from dataclasses import dataclass

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from longspan.utils.addresses import is_loopback

# The only routes that the page needs. Gradio's others hand out files, fetch URLs and call components' methods.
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
    token: str | None  # used when there is no login: sent once in the URL, and then in a cookie
    cookie: str = "longspan"  # the cookie's name

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)["Content-Security-Policy"] = _POLICY
            await send(message)

        refusal = None if scope["type"] == "lifespan" else self._refusal(HTTPConnection(scope))
        await (refusal or self.app)(scope, receive, send_with_policy)

    def _refusal(self, request: HTTPConnection) -> Response | None:
        headers = request.headers
        host = headers.get("host", "")
        # Gradio's origin check is too lax: it trusts every port of localhost, and any origin on other hosts.
        if headers.get("origin") not in (None, f"http://{host}", f"https://{host}"):
            return PlainTextResponse("Requests from other sites are refused.", 403)
        if self.login:
            expected = b"Basic " + base64.b64encode(self.login.encode())
            if not secrets.compare_digest(headers.get("authorization", "").encode(), expected):
                challenge = {"WWW-Authenticate": 'Basic realm="longspan", charset="UTF-8"'}
                return PlainTextResponse("Log in with the user and password of --login.", 401, challenge)
        # Block DNS rebinding: a site that points its name at 127.0.0.1 would pass the origin check.
        elif not is_loopback(re.sub(r":[0-9]+$", "", host).strip("[]")):
            return PlainTextResponse("Open this page as localhost, or start the server with --login.", 403)
        elif self._is_token(request.query_params.get("token")):
            # Move the token into a cookie and redirect, so that it does not stay in the address bar.
            others = request.url.remove_query_params("token").query
            response = RedirectResponse(f"./?{others}" if others else "./", 303)
            response.set_cookie(self.cookie, str(self.token), httponly=True, samesite="lax")
            return response
        elif not self._is_token(request.cookies.get(self.cookie)):
            return PlainTextResponse("Open the whole address that `longspan web-ui` printed, with its token.", 403)
        return None if _ROUTES.fullmatch(request.scope["path"]) else PlainTextResponse("Not found.", 404)

    def _is_token(self, given: str | None) -> bool:
        return bool(given and self.token and secrets.compare_digest(given.encode(), self.token.encode()))
