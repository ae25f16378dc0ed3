"""Reads a model's YAML file, within limits that keep any reader of it quick.

It imports nothing of lowtide, since the pipeline's Hydra plugin runs it too, in DVC's own Python.
"""

import re
from typing import Any

import yaml

MAX_BYTES, MAX_DEPTH, MAX_VALUES = 2**20, 20, 10_000


class _Loader(yaml.SafeLoader):
    """Reads 1e-5 as a number, as YAML 1.2 and the pipeline do."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        lines: dict[str, int] = {}
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in lines:
                raise ValueError(
                    f"the key {key.value!r} is on line {lines[key.value]} and again on line {key.start_mark.line + 1}"
                )
            lines[str(key.value)] = key.start_mark.line + 1
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), "-+0123456789")


def parse(content: bytes) -> Any:
    """Its data, or a `ValueError` that says what is wrong."""
    if len(content) > MAX_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_BYTES // 2**20} MiB")
    try:
        _require_small(content)
        return yaml.load(content, _Loader)
    except yaml.YAMLError as error:
        raise ValueError(f"this is not valid YAML: {' '.join(str(error).split())}") from None


def _require_small(content: bytes) -> None:
    """An alias counts as all that it stands for. Nothing is built, so this takes time in proportion to the text."""
    count, sizes, opened = 0, dict[str | None, tuple[int, int]](), list[tuple[str | None, int]]()
    depths = [0]  # the deepest level reached within each open list or mapping
    for event in yaml.parse(content, _Loader):
        line = event.start_mark.line + 1 if event.start_mark else 0
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, count))
            depths.append(len(opened))
            count += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            (anchor, first), deepest = opened.pop(), depths.pop()
            sizes[anchor], depths[-1] = (count - first, deepest - len(opened)), max(depths[-1], deepest)
        elif isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in opened):
                raise ValueError(f"the alias *{event.anchor} on line {line} is inside what it stands for")
            values, depth = sizes.get(event.anchor, (1, 0))
            count, depths[-1] = count + values, max(depths[-1], len(opened) + depth)
        else:
            count += isinstance(event, yaml.ScalarEvent)
        if depths[-1] > MAX_DEPTH:
            raise ValueError(f"line {line} is nested deeper than the limit of {MAX_DEPTH} levels")
        if count > MAX_VALUES:
            raise ValueError(f"by line {line} it has more than the limit of {MAX_VALUES:,} values, aliases written out")
