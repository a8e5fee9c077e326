"""Keeps web pages from using a server whose only protection is that it listens on loopback.

A page can post to loopback, which its Origin shows. It can also make its own name resolve to
loopback, and then read the replies, which its Host shows.
"""

import re
from collections.abc import Iterable
from http import HTTPStatus
from ipaddress import IPv4Address, IPv6Address, ip_address

from fastapi import Request

from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.serving.limits import Refusal

_HOST = re.compile(r"(?:[a-z][a-z\d+.-]*://)?(?:\[([\da-f:.]+)\]|([\w*.-]+?)\.?)(?::\d*)?/?")


class AllowedHosts:
    """Holds on loopback, and on every address once the operator has named a host."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names: set[str] = set()
        for given in names:
            name = given if _address(given) else _name(given)
            if not name or (name != "*" and "*" in name.removeprefix("*.")):
                raise AmxError(f"An allowed host is NAME, *.DOMAIN or *, and not {given!r}")
            self._names.add(name)

    def check(self, request: Request) -> None:
        # The connection's own end. A Unix socket has no address, and no page can reach it.
        own = _address((request.scope.get("server") or [""])[0])
        if "*" in self._names or not (self._names or (own and own.is_loopback)):
            return
        for header in ("Host", "Origin"):
            if not all(self._allows(_name(each), own) for each in request.headers.getlist(header)):
                raise Refusal(
                    HTTPStatus.FORBIDDEN,
                    f"The request's {header} is foreign to this server, which has no API key: give "
                    "it a key, or allow that name with --allow-host (allowed_hosts)",
                )

    def _allows(self, name: str, own: IPv4Address | IPv6Address | None) -> bool:
        if address := _address(name):
            is_local = address.is_loopback or address.is_unspecified
            return is_local or address == own or name in self._names
        domains = (each[1:] for each in self._names if each.startswith("*."))
        return name in ("localhost", *self._names) or name.endswith((".localhost", *domains))


def _name(host_or_origin: str) -> str:
    """Without its scheme and its port. It is empty if the text is no such thing."""
    match = _HOST.fullmatch(host_or_origin.lower())
    return match[1] or match[2] if match else ""


def _address(name: str) -> IPv4Address | IPv6Address | None:
    try:
        address = ip_address(name)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address
