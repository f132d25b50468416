"""Addresses and interfaces, for hosts whose own names need not resolve."""

import socket
from contextlib import suppress
from ipaddress import ip_address

import psutil

_ANY_PORT = 9


def resolve(host: str) -> str | None:
    """An address of the host, IPv4 if it has one. None if the name does not resolve."""
    with suppress(OSError, UnicodeError):
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
        return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])
    return None


def is_loopback(host: str) -> bool:
    """Whether it means "this host" wherever it is read. Other names are not looked up."""
    try:
        return ip_address(host).is_loopback or ip_address(host).is_unspecified
    except ValueError:
        return host == "localhost"


def interface_towards(address: str) -> str | None:
    """The interface whose address this host sends from to reach that one. None if there is no route."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((address, _ANY_PORT))  # it only chooses the route, and sends nothing
        source = probe.getsockname()[0].partition("%")[0]
        for name, entries in psutil.net_if_addrs().items():
            if any(entry.address.partition("%")[0] == source for entry in entries):
                return name
    return None
