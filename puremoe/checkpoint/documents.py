"""Reading a JSON file within limits, so that nothing after it runs out of stack or memory."""

import json
from pathlib import Path
from typing import Any

from puremoe.pure.checks import Checker

MIB = 2**20
DEEPEST = 32


def read_json(check: Checker, path: Path, largest: int) -> dict[str, Any]:
    """The object in a file of at most ``largest`` bytes."""
    if (size := path.stat().st_size) > largest:
        raise check.fail(f"{path} has {size:,} bytes, and the limit is {largest // MIB:,} MiB")
    too_deep = check.fail(f"{path} is nested more than {DEEPEST} deep, which is the limit")
    try:
        found = json.loads(path.read_bytes())  # From bytes, it works out the encoding.
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise check.fail(f"{path} is not valid JSON, so truncated or corrupted: {error}") from None
    if not isinstance(found, dict):
        raise check.fail(f"{path} holds a {type(found).__name__}, not a JSON object")
    level: list[Any] = [found]
    for _ in range(DEEPEST):
        members = (x.values() if type(x) is dict else x for x in level)
        level = [x for group in members for x in group if type(x) in (dict, list)]
    if level:
        raise too_deep
    return found
