"""Who may read the viewer, and what a browser may do with its pages."""

import hmac
import ipaddress
import re
from collections.abc import Collection
from dataclasses import dataclass, field

from flask import Request
from werkzeug.datastructures import WWWAuthenticate
from werkzeug.exceptions import Forbidden, Unauthorized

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


@dataclass(frozen=True)
class Access:
    """Cannot be built for a viewer that other machines could read without a token."""

    host: str = "127.0.0.1"
    other_names: Collection[str] = ()
    token: str | None = field(default=None, repr=False)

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

    def check(self, request: Request) -> None:
        # Any website can point a name of its own at this address, and then read the pages as its own.
        if not self._knows(_name_in(request.headers.get("Host", ""))):
            raise Forbidden(
                "The viewer does not answer to this host name. Open the address that it printed, "
                "or start it with --allow-host NAME."
            )
        if self.token is None:
            return
        given = request.authorization
        secret = (given.password if given.type == "basic" else given.token) if given else None
        if not hmac.compare_digest((secret or "").encode(errors="replace"), self.token.encode()):
            raise Unauthorized(
                f"Reload, and give the value of {TOKEN_VARIABLE} as the password. Any user name will do.",
                www_authenticate=WWWAuthenticate("basic", {"realm": "langgraph-compat"}),
            )

    def _knows(self, name: str | None) -> bool:
        if name is None:
            return False
        is_named = name in (self.host.lower(), *map(_name_in, self.other_names))
        return is_named or _is_loopback(name) or (self.token is not None and _address(name) is not None)
