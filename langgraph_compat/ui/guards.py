"""Who may read the viewer, and what a browser may do with its pages."""

import hmac
import ipaddress
import re
import secrets
from collections.abc import Collection
from dataclasses import dataclass, field
from urllib.parse import quote, urlencode

from flask import Request, after_this_request
from werkzeug.datastructures import WWWAuthenticate
from werkzeug.exceptions import Forbidden, Unauthorized
from werkzeug.utils import redirect
from werkzeug.wrappers import Response

from langgraph_compat.errors import InvalidInputError

TOKEN_VARIABLE = "LANGGRAPH_COMPAT_UI_TOKEN"

# The pages have no script and no inline style, so stored text that escaped its quoting could still do nothing.
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; img-src 'self'; form-action 'self'; base-uri 'none'; "
        "frame-ancestors 'none'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}

_HOST_HEADER = re.compile(r"(?:\[(?P<ipv6>[0-9a-f:.]+)\]|(?P<name>[0-9a-z._-]+))(?::[0-9]{1,5})?")
_TOKEN = re.compile(r"[A-Za-z0-9._~+/-]{16,}={0,2}")
_MAKE_A_TOKEN = "`openssl rand -hex 16` makes one."


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def _is_loopback(host: str) -> bool:
    return host.lower() == "localhost" if (address := _address(host)) is None else address.is_loopback


def _name_in(header: str) -> str | None:
    found = _HOST_HEADER.fullmatch(header.lower())
    return None if found is None else found["ipv6"] or found["name"]


def _matches(given: str | None, secret: str) -> bool:
    return hmac.compare_digest((given or "").encode(errors="replace"), secret.encode())


@dataclass(frozen=True)
class Access:
    """Every request needs the token: as a password, a bearer token or `?token=`, which also sets a cookie.

    A browser sends a host's cookies to all its ports, and so to other users' servers. The browser is therefore
    redirected to a random path, and the cookie is limited to that path. Access takes both the path and the cookie.
    """

    host: str = "127.0.0.1"
    other_names: Collection[str] = ()
    # The token that the user chose. Without it, the viewer makes one, and serves only this machine.
    token: str | None = field(default=None, repr=False)
    _run_token: str = field(default_factory=lambda: secrets.token_hex(16), init=False, repr=False)
    folder: str = field(default_factory=lambda: f"/{secrets.token_hex(8)}", init=False, repr=False)

    def __post_init__(self) -> None:
        if self.token is not None and not _TOKEN.fullmatch(self.token):
            raise InvalidInputError(
                f"{TOKEN_VARIABLE} must have at least 16 letters, digits or marks from ._~+/-. {_MAKE_A_TOKEN}"
            )
        for name in self.other_names:
            if _name_in(name) is None:
                raise InvalidInputError(f"{name!r} is not a host name. Give a name alone, such as viewer.internal.")
        for name in () if self.token else (self.host, *self.other_names):
            if not _is_loopback(name):
                raise InvalidInputError(
                    f"Other machines could read every thread at {name!r}, so the viewer needs a token. "
                    f"Set {TOKEN_VARIABLE}; {_MAKE_A_TOKEN}"
                )

    @property
    def sign_in(self) -> str:
        """The query for the printed address. A token that the user chose outlives this run, so it is never printed."""
        return "" if self.token else f"?token={self._run_token}"

    def check(self, request: Request) -> Response | None:
        """Raise unless the request may read. A browser that signs in gets a redirect."""
        # Any website can point a name of its own at this address, and then read the pages as its own.
        if not self._is_allowed_host(_name_in(request.headers.get("Host", ""))):
            raise Forbidden(
                "The viewer does not answer to this host name. Open the address that it printed, "
                "or start it with --allow-host NAME."
            )
        if _matches(request.args.get("token"), self.token or self._run_token):
            return self._signed_in(request)
        given = request.authorization
        secret = (given.password if given.type == "basic" else given.token) if given else None
        name, value = self._cookie(request.script_root)
        if _matches(secret, self.token or self._run_token) or _matches(request.cookies.get(name), value):
            return None
        if request.path.startswith("/api/"):
            raise Unauthorized(
                f"Send `Authorization: Bearer TOKEN`, with the value of {TOKEN_VARIABLE} or the token that the viewer "
                "printed.",
                www_authenticate=WWWAuthenticate("bearer", {"realm": "langgraph-compat"}),
            )
        raise Unauthorized(
            f"Reload, and give the value of {TOKEN_VARIABLE} as the password. Any user name will do."
            if self.token
            else "Open the address that the viewer printed, or reload and give its token as the password.",
            www_authenticate=WWWAuthenticate("basic", {"realm": "langgraph-compat"}),
        )

    def _signed_in(self, request: Request) -> Response | None:
        # A script may keep no cookies, and visits no other port by itself, so it gets its page where it asked.
        is_browser = "text/html" in request.headers.get("Accept", "")
        folder = self.folder if is_browser else request.script_root

        @after_this_request
        def set_cookie(response: Response) -> Response:
            # SameSite=Strict would withhold the cookie after a click on another site, such as a web terminal.
            response.set_cookie(*self._cookie(folder), path=f"{folder}/", httponly=True, samesite="Lax")
            return response

        query = urlencode([pair for pair in request.args.items(multi=True) if pair[0] != "token"])
        return redirect(f"{folder}{quote(request.path)}?{query}".removesuffix("?"), 303) if is_browser else None

    def _cookie(self, folder: str) -> tuple[str, str]:
        """The cookie's name and value. Both are unique to this run, so two viewers do not overwrite each other's."""
        digest = hmac.new(self._run_token.encode(), folder.encode(), "sha256").hexdigest()
        return f"langgraph-compat-{digest[:8]}", digest[8:]

    def _is_allowed_host(self, name: str | None) -> bool:
        if name is None:
            return False
        is_named = name in (self.host.lower(), *map(_name_in, self.other_names))
        return is_named or _is_loopback(name) or (self.token is not None and _address(name) is not None)
