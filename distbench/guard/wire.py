"""What the ranks and their watchdog say to each other: one JSON object a line, over TCP."""

import json
import socket
import threading
from contextlib import suppress
from typing import Any

Message = dict[str, Any]


class Wire:
    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.connection = connection
        self._lines = connection.makefile("rb")
        self._sending = threading.Lock()
        self._last_line = b""

    def send(self, kind: str, **content: Any) -> None:
        """A lost peer is noticed by whoever receives."""
        with self._sending, suppress(OSError):
            self.connection.sendall(json.dumps({"kind": kind, **content}).encode() + b"\n")

    def receive(self, most_bytes: int = -1) -> Message | None:
        """None once the other end has gone."""
        self._last_line = b""
        try:
            self._last_line = self._lines.readline(most_bytes)
            message = json.loads(self._last_line)
        except (OSError, ValueError, RecursionError):
            return None
        return message if isinstance(message, dict) else None

    def last_words(self) -> str:
        """What followed the last message. A rank that crashes has faulthandler write its stacks there."""
        lines = [self._last_line]
        with suppress(OSError):
            lines.extend(self._lines)
        return b"".join(lines).decode(errors="replace")


def listen(across_hosts: bool) -> socket.socket:
    if across_hosts and socket.has_dualstack_ipv6():
        return socket.create_server(("", 0), family=socket.AF_INET6, dualstack_ipv6=True, backlog=4096)
    return socket.create_server(("" if across_hosts else "127.0.0.1", 0), backlog=4096)
