"""Having ranks agree on a collective before they start it.

Backends abort, hang or deliver garbage when ranks send different things.
"""

import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from puremoe.kernels.runtime.hosts import Hosts


class Script:
    """The collectives of a compiled graph with static shapes, which are the same at every run.

    The first run agrees on each. In a later one, ranks that find they have the same script skip
    the rest of their messages.
    """

    def __init__(self) -> None:
        self.digests: dict[Agreement, int] = {}
        self.begun: dict[Agreement, bool] = {}  # In this run; and whether all have the script.
        self.is_known = False

    @contextmanager
    def running(self) -> Iterator[None]:
        before, _now.script, self.begun = _now.script, self, {}
        self.digests = self.digests if self.is_known else {}
        try:
            yield
            self.is_known = True
        finally:
            _now.script = before


class _Now(threading.local):
    script: Script | None = None


_now = _Now()


class Agreement:
    """For the mesh axis ``name``, whose ranks have these ``places`` among the ``hosts``."""

    def __init__(self, name: str, hosts: Hosts, places: list[int]) -> None:
        self.name, self.hosts, self.places = name, hosts, places

    def expect(self, what: str) -> None:
        """Raise on every rank unless all are about to do ``what``."""
        if not (_now.script and _now.script.begun.get(self)):
            self.tell(what, b"")

    def tell(self, what: str, mine: bytes) -> list[bytes]:
        """The same, and every rank's bytes."""
        script, digest = _now.script, b""
        if script and not script.is_known:
            script.digests[self] = zlib.crc32(what.encode(), script.digests.get(self, 0))
        elif script and self in script.digests and self not in script.begun:
            digest = b"%x" % script.digests[self]
        rows = self.hosts.gather(b"\0".join([what.encode(), digest, mine]))
        doing, digests, told = zip(*[rows[i].split(b"\0", 2) for i in self.places], strict=True)
        for index, other in enumerate(doing):
            if other != doing[0]:
                raise ValueError(
                    f"the ranks of mesh axis {self.name} disagree: rank 0 has a "
                    f"{doing[0].decode()}, but rank {index} has a {other.decode()}"
                )
        if script and digest:
            script.begun[self] = len({*digests}) == 1
        return list(told)
