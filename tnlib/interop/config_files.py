"""Reads a YAML or JSON file as plain data, and hands out its entries by name."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tnlib.checkpoint.files import PathLike
from tnlib.sizes import readable_bytes

MOST_BYTES, MOST_VALUES = 500_000, 100_000  # An alias counts as often as it is used.
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$")
_REQUIRED: Any = object()


def _parsed_yaml(text: str) -> object:
    import yaml  # Slow to import.

    try:
        loader = yaml.SafeLoader(text)
        waiting = [root] if (root := loader.get_single_node()) else []
        for _ in range(MOST_VALUES):  # Before anything is built from the aliases.
            if not waiting:
                return root and loader.construct_document(root)
            if isinstance(node := waiting.pop(), yaml.MappingNode):
                _unique([(key.value, None) for key, _ in node.value if key.tag.endswith(":str")])
                waiting += [it for pair in node.value for it in pair]
            elif isinstance(node, yaml.SequenceNode):
                waiting += node.value
            if len(waiting) > MOST_VALUES:
                break
    except yaml.YAMLError as error:
        raise ValueError(" ".join(str(error).split())) from error
    raise ValueError(f"it refers to itself, or has more than {MOST_VALUES:,} values")


def _unique(pairs: list[tuple[str, object]]) -> dict[str, object]:
    found: dict[str, object] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r} occurs twice in one place")
        found[key] = value
    return found


def as_number(value: Any) -> Any:
    """Return text that spells a number as that number, and a whole one as an integer."""
    if isinstance(value, str) and _NUMBER.match(value):
        value = float(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def read(path: PathLike) -> "Entries":
    """Return the entries at the top of a file, which is JSON if its name says so."""
    from bs4 import UnicodeDammit

    with (file := Path(path).expanduser()).open("rb") as stream:
        if len(content := stream.read(MOST_BYTES + 1)) > MOST_BYTES:
            raise ValueError(f"{path} is larger than the limit of {readable_bytes(MOST_BYTES)}")
    text = UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
    try:
        is_json = file.suffix.lower() == ".json"
        found = json.loads(text, object_pairs_hook=_unique) if is_json else _parsed_yaml(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"cannot read {path}: {error}") from error
    return Entries(found, str(path))


class Entries:
    """A mapping whose entries are taken one by one, so that those left over can be refused.

    An entry that is null counts as absent.
    """

    def __init__(self, values: object, place: str) -> None:
        if not isinstance(values, Mapping):
            raise ValueError(f"{place} must hold keys and values, got {values!r:.40}")
        self.left = {key: as_number(it) for key, it in values.items() if it is not None}
        self.place = place

    def take(self, key: str, default: Any = _REQUIRED) -> Any:
        if default is _REQUIRED and key not in self.left:
            raise ValueError(f"{self.place} lacks the key {key!r}")
        return self.left.pop(key, default)

    def drop(self, *keys: str) -> None:
        for key in keys:
            self.left.pop(key, None)

    def finish(self) -> None:
        """Raise if an entry has not been taken."""
        if self.left:
            raise ValueError(f"{self.place} has the unknown key {next(iter(self.left))!r}")

    def objects(self, key: str, kind: str) -> Iterator[tuple[str, "Entries"]]:
        """Take one object or a list of them. Yields the name of each one's class, and its parameters."""
        given = self.take(key, [])
        for number, item in enumerate(given if isinstance(given, list) else [given], 1):
            pair = Entries(
                item,
                f"{self.place} > {kind} {number}"
                if kind in ("layer", "head")
                else f"{self.place} > {key}",
            )
            name, parameters = pair.take(f"{kind}_class"), pair.take(f"{kind}_parameters", {})
            pair.finish()
            (own := Entries(parameters, pair.place)).drop("name", "device")
            yield str(name), own

    def object(self, key: str, kind: str) -> tuple[str, "Entries"] | None:
        """Like ``objects``, for at most one."""
        if len(found := list(self.objects(key, kind))) > 1:
            raise ValueError(f"{self.place} has several {key}, and may have only one")
        return found[0] if found else None
