"""Short messages between the hosts of some ranks, which never wait for a GPU.

Every collective starts with one, so it has to be quick. gloo hands each message to its threads and
back, so ranks on one machine talk through that machine's own sockets instead.
"""

import socket
import struct
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch

_LENGTH = struct.Struct("q")
_HEAD = 1024  # The bytes of a first message. One that needs more is followed by a second.
_BUFFERED = 8000  # All ranks send before any receives, so a message must fit the smallest buffer.


class Hosts:
    """The ranks of a gloo ``group``, in its order. They connect at their first message."""

    def __init__(self, group: Any, timeout: float) -> None:
        self.group, self.timeout = group, timeout
        self.rank, self.size = group.rank(), group.size()
        self._peers: list[socket.socket] | None = None  # Empty if the ranks are not on one machine.

    def gather(self, mine: bytes) -> list[bytes]:
        """Every rank's bytes."""
        if self.size == 1:
            return [mine]
        if self._peers is None:
            self._peers = []
            self._peers = self._connected()
        head = (_LENGTH.pack(len(mine)) + mine)[:_HEAD].ljust(_HEAD)
        heads = self._exchange(head)
        lengths = [_LENGTH.unpack_from(head)[0] for head in heads]
        rows = [head[_LENGTH.size :] for head in heads]
        if max(lengths) > len(rows[0]):
            rows = self._exchange(mine.ljust(max(lengths)))
        return [row[:n] for row, n in zip(rows, lengths, strict=True)]

    def close(self) -> None:
        self._hang_up()
        self.group = None  # Compiled code may hold on to this, which must not keep gloo's sockets.

    def _hang_up(self) -> None:
        for peer in self._peers or ():
            peer.close()

    def _connected(self) -> list[socket.socket]:
        """A socket to each other rank, in order. An address is a file in a private folder."""
        with ExitStack() as temporary:
            address, peers = b"", []
            with suppress(OSError, AttributeError):  # Windows has no such sockets.
                listener = temporary.enter_context(self._socket())
                folder = temporary.enter_context(tempfile.TemporaryDirectory(prefix="puremoe-"))
                listener.bind(bytes(Path(folder, "host")))
                listener.listen(self.size)
                address = bytes(Path(folder, "host"))
            addresses, is_reached = self.gather(address), False
            with suppress(OSError):  # Another machine does not have the file.
                for theirs in addresses[: self.rank] if all(addresses) else ():
                    peers.append(self._socket())
                    peers[-1].connect(theirs)
                    peers[-1].sendall(_LENGTH.pack(self.rank))
                is_reached = all(addresses)
            if not all(self.gather(b"1" * is_reached)):
                for peer in peers:
                    peer.close()
                return []
            later = [listener.accept()[0] for _ in range(self.rank + 1, self.size)]
        for peer in later:
            peer.settimeout(self.timeout)
        return peers + sorted(later, key=lambda x: _LENGTH.unpack(_receive(x, _LENGTH.size)))

    def _socket(self) -> socket.socket:
        made = socket.socket(socket.AF_UNIX)
        made.settimeout(self.timeout)
        return made

    def _exchange(self, mine: bytes) -> list[bytes]:
        """All ranks send as many bytes."""
        if self._peers and len(mine) <= _BUFFERED:
            return self._by_sockets(mine, self._peers)
        return self._by_gloo(mine)

    def _by_sockets(self, mine: bytes, peers: list[socket.socket]) -> list[bytes]:
        try:
            for peer in peers:
                peer.sendall(mine)
            rows = [_receive(peer, len(mine)) for peer in peers]
        except OSError as error:
            self._hang_up()  # A late answer must not pass for that of a later message.
            raise RuntimeError(f"a rank did not answer: {error}") from None
        return [*rows[: self.rank], mine, *rows[self.rank :]]

    def _by_gloo(self, mine: bytes) -> list[bytes]:
        """On gloo an all-to-all of copies is quicker than an all-gather."""
        copies, rows = bytearray(mine * self.size), bytearray(len(mine) * self.size)
        buffers = [torch.frombuffer(x, dtype=torch.uint8) for x in (rows, copies)]
        self.group.alltoall_base(*buffers, [], []).wait()
        return [bytes(rows[at : at + len(mine)]) for at in range(0, len(rows), len(mine))]


def _receive(peer: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (part := peer.recv(size - len(data))):
            raise ConnectionResetError("it has closed its connection")
        data += part
    return data
