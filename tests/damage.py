"""For tests of bad input: a cap on memory, and JSON with one thing wrong."""

import copy
import re
import resource
from contextlib import contextmanager
from pathlib import Path

ODD_VALUES = [
    *(None, True, "", "4", "../x", "\0", "\ud800", [], {}, [[]], [0], [-1, 2**63], {"a": 1}),
    *(-1, 0, 1, 3, 0.5, 10**9, 2**63, 10**30, 1e30, float("inf"), float("nan")),
]


@contextmanager
def memory_cap(room=2**30):
    """Allocations fail once the process has grown by `room` bytes."""
    status, limits = Path("/proc/self/status"), resource.getrlimit(resource.RLIMIT_DATA)
    if status.exists():
        used = 1024 * int(re.search(r"VmData:\s*(\d+)", status.read_text())[1])
        resource.setrlimit(resource.RLIMIT_DATA, (used + room, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, limits)


def places(document):
    """Each `(container, key)` in it."""
    for key in document if isinstance(document, dict) else range(len(document)):
        yield document, key
        if isinstance(document[key], (dict, list)):
            yield from places(document[key])


def mutated(document, draw):
    """A copy with one entry removed, repeated, nudged or replaced."""
    document = copy.deepcopy(document)
    everywhere = list(places(document))
    container, key = draw.choice(everywhere)
    change = draw.choice(["remove", "repeat", "nudge", "borrow", "replace", "replace"])
    if change == "remove":
        del container[key]
    elif change == "repeat" and isinstance(container, list):
        container.insert(key, container[key])
    elif change == "nudge" and type(container[key]) is int:
        container[key] += draw.choice([-1, 1])
    elif change == "borrow":
        other, other_key = draw.choice(everywhere)
        container[key] = copy.deepcopy(other[other_key])
    else:
        container[key] = draw.choice(ODD_VALUES)
    return document
