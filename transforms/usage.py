"""Which Python code a call runs, and which attributes that code may read of which objects."""

import dis
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date, datetime
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any, NamedTuple

EVERY = "*"  # Among names: any attribute at all.
# Among names: the user's own code has the object, outside any registered operator.
DIRECT = "<direct>"

# Their globals hold caches and registries. The settings among them are a graph's ``FLAGS``.
_LIBRARIES = {*sys.stdlib_module_names, "numpy", "optree", "puremoe", "torch", "triton"}
_BY_COMPUTED_NAME = {"getattr", "vars", "__dict__", "attrgetter", "asdict", "astuple"}
_CLOCKS = (
    *(time.time, time.time_ns, time.monotonic, time.monotonic_ns, time.perf_counter),
    *(time.perf_counter_ns, time.process_time, datetime.now, datetime.today, date.today),
)
_OUTSIDE: dict[Any, str] = {open: "opens a file", **dict.fromkeys(_CLOCKS, "reads the clock")}


class Names(NamedTuple):
    """What a piece of code mentions. A string may be an attribute's name, or a global's."""

    globals: frozenset[str]
    attributes: frozenset[str]
    imports: frozenset[str]


def is_library(module: Any) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def _is_for_the_user(frame: FrameType, is_file: bool) -> bool:
    """A file may be opened on the user's behalf. A logger reads the clock on its own."""
    module = str(frame.f_globals.get("__name__"))
    if is_file and frame.f_back and module.startswith(("pathlib", "numpy", "torch.serialization")):
        return _is_for_the_user(frame.f_back, is_file)
    return not is_library(module)


@lru_cache(4096)
def names_in(code: CodeType) -> Names:
    def operands(*opnames: str) -> set[str]:
        return {x.argval for x in instructions if x.opname in opnames}

    instructions = list(dis.get_instructions(code))
    strings = {x for x in code.co_consts if isinstance(x, str)}
    found = operands("LOAD_GLOBAL", "LOAD_NAME")
    attributes = operands("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM") | strings
    found |= strings if "globals" in found else set()
    return Names(frozenset(found), frozenset(attributes), frozenset(operands("IMPORT_NAME")))


class Usage:
    """Filled in by ``observing``.

    Attributes:
        ran: The attributes that each piece of code that ran may read.
        scopes: The globals of each such piece that is the user's own.
        outside: How the user's code has looked beyond the program, if it has.
        held: By an object's id, the attributes that the code which held it may read.
    """

    def __init__(self) -> None:
        self.outside: str | None = None
        self.in_operator = False
        self.ran: dict[CodeType, frozenset[str]] = {}
        self.scopes: dict[CodeType, dict[str, Any]] = {}
        self.held: defaultdict[int, set[frozenset[str]]] = defaultdict(set)

    @contextmanager
    def observing(self) -> Iterator[None]:
        before: Any = sys.getprofile()
        sys.setprofile(self._note)
        try:
            yield
        finally:
            sys.setprofile(before if callable(before) else None)
            if before is not None and not callable(before):
                before.enable()  # cProfile's hook is in C, and only it can put that back.

    @contextmanager
    def paused(self) -> Iterator[None]:
        before = sys.getprofile()
        sys.setprofile(None)
        try:
            yield
        finally:
            sys.setprofile(before)

    @contextmanager
    def within_operator(self) -> Iterator[None]:
        """To register an operator with torch is to say that it depends only on its arguments."""
        before, self.in_operator = self.in_operator, True
        try:
            yield
        finally:
            self.in_operator = before

    def _note(self, frame: FrameType, event: str, result: Any) -> None:
        if event == "c_call" and (act := _OUTSIDE.get(result)):
            self.outside = act if _is_for_the_user(frame, result is open) else self.outside
        if event not in ("call", "return"):
            return
        values = list(frame.f_locals.values())
        names = self._attributes(frame)
        if strings := {x for x in values if type(x) is str}:  # As in ``getattr(self, name)``.
            names = names | strings
        for x in values:
            self.held[id(x)].add(names)
        if event == "return" and frame.f_back and frame.f_back.f_code in self.ran:
            self.held[id(result)].add(self.ran[frame.f_back.f_code])

    def _attributes(self, frame: FrameType) -> frozenset[str]:
        code = frame.f_code
        if code not in self.ran:
            names = names_in(code)
            # Its own name too: nothing mentions ``__call__`` or ``__getitem__``.
            self.ran[code] = names.attributes | {code.co_name}
            if not is_library(frame.f_globals.get("__name__")):
                self.scopes[code] = frame.f_globals
                if _BY_COMPUTED_NAME & (names.globals | names.attributes):
                    self.ran[code] |= {EVERY}
        if code in self.scopes and not self.in_operator and DIRECT not in self.ran[code]:
            self.ran[code] |= {DIRECT}
        return self.ran[code]
