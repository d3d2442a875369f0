"""Who may use the server: its API keys, the web pages and host names that it answers, and who shares what."""

import hashlib
import ipaddress
import json
import re
import secrets
import socket
from collections.abc import Mapping
from dataclasses import dataclass, field

LOOPBACK_HOSTS = ("localhost", "localhost.", "*.localhost", "127.0.0.1", "[::1]")
LOOPBACK_ORIGINS = r"https?://(([a-z0-9-]+\.)*localhost\.?|127(\.[0-9]{1,3}){3}|\[::1\])(:[0-9]+)?"

_ORIGIN = re.compile(r"\*|null|[a-z][a-z0-9+.-]*://[^/?#*@\s]+")
_HOST = re.compile(r"\*|(\*\.)?[a-z0-9_.-]+|\[[0-9a-f:.]+\]")


@dataclass(frozen=True)
class Access:
    """The flags that say who may use the server. `address` is the one on which it listens."""

    api_keys: tuple[str, ...] = field(default=(), repr=False)
    origins: tuple[str, ...] = ()
    hosts: tuple[str, ...] = ()
    address: str = "127.0.0.1"

    def __post_init__(self) -> None:
        if not all(key.strip() for key in self.api_keys):
            raise ValueError("The API key is empty, and would guard nothing. Give one, or leave it out.")
        for origin in self.allowed_origins:
            if not _ORIGIN.fullmatch(origin):
                raise ValueError(f"--allow-origin {origin} is not an origin. Write it as https://example.com[:PORT].")
        for host in self.hosts:
            if not _HOST.fullmatch(host.lower()):
                raise ValueError(f"--allow-host {host} is not a host name. Write it as example.com, without a port.")

    @property
    def allowed_origins(self) -> list[str]:
        """The origins that are allowed beside the loopback ones, spelt as a browser sends them."""
        return [_as_browsers_send(origin) for origin in self.origins]

    @property
    def allowed_hosts(self) -> list[str]:
        """The patterns that a request's Host header must match.

        A web page can point its own name at this machine, and then counts as the server's own origin. Only the Host
        header gives it away. A key stops such a page too, and a server on a network has names that we don't know.
        """
        if self.api_keys or not _is_loopback(self.address):
            return ["*"]
        address = f"[{self.address}]" if ":" in self.address else self.address
        return [host.lower() for host in (*LOOPBACK_HOSTS, address, *self.hosts)]

    def accepts(self, key: bytes) -> bool:
        """Whether a request with this API key may be answered. Any may, if the server has no keys."""
        return not self.api_keys or any(secrets.compare_digest(key, valid.encode()) for valid in self.api_keys)


def is_among(host_header: str, patterns: list[str]) -> bool:
    """Whether a Host header's name is one of the patterns. A leading * in one stands for any text."""
    name = re.sub(r":[0-9]*\Z", "", host_header.lower())
    return any(name.endswith(pattern[1:]) if pattern.startswith("*") else name == pattern for pattern in patterns)


def scope_of(api_key: bytes, user_ids: Mapping[str, str]) -> bytes:
    """A request's scope. Only requests of one scope share cached prefixes, images and the draft memory.

    It is a digest, so that what the engine keeps is small and holds no key.
    """
    return hashlib.sha256(json.dumps([api_key.hex(), sorted(user_ids.items())]).encode()).digest()


def _as_browsers_send(origin: str) -> str:
    origin = origin.lower().removesuffix("/")
    return origin.removesuffix(":443" if origin.startswith("https:") else ":80")


def _is_loopback(address: str) -> bool:
    """Whether all that a name or an address stands for is this machine's loopback interface."""
    if not address:  # It stands for every interface.
        return False
    try:
        sockets = socket.getaddrinfo(address, None)
    except OSError as error:
        raise ValueError(f"--host {address} can't be resolved ({error}). Give an address of this machine.") from error
    return all(ipaddress.ip_address(socket_address[0]).is_loopback for *_, socket_address in sockets)
