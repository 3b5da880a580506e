"""The API reference, from the docstring of every exported name."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import puremoe

# A name goes under the heading with the longest entry that its module's name starts with.
SECTIONS = {
    "The layer": ["pure", "pure.routers.dispatch"],
    "Routing": ["pure.routers", *(f"pure.layer.{name}" for name in ("soft", "losses", "stat"))],
    "Keys": ["pure.keys"],
    "Optimizers": ["pure.optim"],
    "Transforms": ["transforms"],
    "Meshes and collectives": ["pure.sharding", "transforms.sharding"],
    "Experts across ranks": ["pure.layer.parallel", "pure.layer.rebalance", "pure.optim.sharded"],
    "Checkpoints, NumPy and plots": ["checkpoint", "arrays", "plot"],
    "Other libraries": [""],
}

_HEADER = """\
# API reference

<!-- Made from the docstrings by `make docs`. -->

Every public name, as reached from `import puremoe as pm`. The letters in shapes are explained in
[Concepts](concepts.md#shapes).

| Subject | Names |
|---|---|"""


def page() -> str:
    sections: dict[str, dict[str, Any]] = {title: {} for title in SECTIONS}
    for name, value in sorted(exported(puremoe), key=lambda pair: (pair[0].lower(), pair[0])):
        sections[_section(value)][name] = value
    index, body, anchors = [], [], set[str]()
    for title, members in sections.items():
        heading = anchor(title, anchors)
        links = [f"[`{name}`](#{anchor(name, anchors)})" for name in members]
        index.append(f"| [{title}](#{heading}) | {', '.join(links)} |")
        body += [f"## {title}", *(_entry(name, value) for name, value in members.items())]
    return "\n\n".join(["\n".join([_HEADER, *index]), *body]) + "\n"


def exported(module: ModuleType, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name in module.__all__:
        value = getattr(module, name)
        if isinstance(value, ModuleType):
            yield from exported(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _section(value: Any) -> str:
    module = value.__module__.removeprefix("puremoe.")
    starts = {start: title for title, entries in SECTIONS.items() for start in entries}
    return starts[max(filter(module.startswith, starts), key=len)]


def anchor(heading: str, taken: set[str]) -> str:
    """As GitHub makes them: ``plan`` after ``Plan`` is ``plan-1``."""
    name = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
    name += "-1" * (name in taken)
    taken.add(name)
    return name


def _entry(name: str, value: Any) -> str:
    if not value.__doc__:
        raise ValueError(f"puremoe.{name} is exported, but has no docstring")
    call = [] if inspect.isabstract(value) else [f"```py\n{_signature(name, value)}\n```"]
    # A blank line ends a block, unless what follows is indented.
    blocks = re.split(r"\n\n(?=\S)", inspect.cleandoc(value.__doc__))
    return "\n\n".join([f"### `{name}`", *call, *map(_markdown, blocks)])


def _signature(name: str, value: Any) -> str:
    """Without annotations, which mostly say that a pytree is ``Any``."""
    parameters = inspect.signature(value).parameters.values()
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    return textwrap.fill(f"{name}{bare}", 96, subsequent_indent="    ")


def _markdown(block: str) -> str:
    if block.startswith(">>>"):
        return f"```pycon\n{block}\n```"
    block = block.replace("``", "`")
    title, _, body = block.partition(":\n")
    if title in ("Args", "Attributes", "Raises"):
        items = re.sub(r"^(\*?\w+): ", r"- `\1`: ", textwrap.dedent(body), flags=re.MULTILINE)
        return f"*{title}*\n\n{items}"
    if title == "Returns":
        return f"*Returns:* {textwrap.dedent(body)}"
    return block
