"""Reads the fields of a logged object in any letter case, and tracks those that were never read."""

import math
import unicodedata
import weakref
from functools import cached_property
from typing import Any

from trimtab.datasets.records import RecordError, parse_json
from trimtab.images import ImageBudget

_FLAGS = {
    **dict.fromkeys(("true", "yes", "1", "1.0"), True),
    **dict.fromkeys(("false", "no", "0", "0.0"), False),
}


class Fields:
    """Holds the fields of one JSON object of a record.

    Args:
        given: The object, or its JSON text.
        name: What messages call it, such as `message`.
        parent: The object that it lies in, which then also reports this one's unread fields.
    """

    def __init__(self, given: Any, name: str = "record", parent: "Fields | None" = None) -> None:
        if isinstance(given, str) and given.lstrip().startswith("{"):
            given = parse_json(given)
        if not isinstance(given, dict):
            raise RecordError(f"bad_shape: a {name.replace('_', ' ')} should be an object")
        self._unread = {"_".join(key.lower().split()): value for key, value in given.items()}
        self._prefix = f"{name}." if parent else ""
        self._children: list[Fields] = []
        self._parent = parent and weakref.proxy(parent)
        if parent:
            parent._children.append(self)

    @cached_property
    def image_budget(self) -> ImageBudget:
        """Counts the pictures of the whole record."""
        return self._parent.image_budget if self._parent else ImageBudget()

    def peek(self, name: str) -> Any:
        """Returns a field, which still counts as unread."""
        return self._unread.get(name)

    def take(self, *names: str) -> Any:
        """Reads the first of these fields that is not empty, or else the first that is not null."""
        given = [name for name in names if self.peek(name) is not None]
        filled = [name for name in given if not is_empty(self.peek(name))]
        return self._unread.pop((filled or given)[0]) if given else None

    def take_list(self, *names: str) -> list[Any]:
        """Reads a list, which may be stored as JSON text. A lone object counts as a list of one."""
        return as_list(self.take(*names), names[0])

    def take_flag(self, name: str) -> bool | None:
        """Reads a field that is true, false or empty."""
        value = self.take(name)
        if (flag := as_flag(value)) is None and not is_empty(value):
            raise RecordError(f"bad_shape: {name} is {value!r:.40}, and should be true or false")
        return flag

    def take_number(self, *names: str) -> float | None:
        """Reads a field that is a finite number or empty."""
        if is_empty(value := self.take(*names)):
            return None
        try:
            number = float(_in_ascii(value) if isinstance(value, str) else value)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if not math.isfinite(number):
            raise RecordError(f"bad_shape: its {names[0]} is {value!r:.40}, and should be a number")
        return number

    def take_id(self, *names: str) -> str:
        """Reads an id as text, which is empty if there is none. pandas saves the id 7 as 7.0."""
        value = self.take(*names)
        is_whole = isinstance(value, float) and value.is_integer()
        return "" if value is None else str(int(value) if is_whole else value)

    def take_rest(self) -> dict[str, Any]:
        """Reads all the remaining fields that are not null."""
        rest, self._unread = self._unread, {}
        return {name: value for name, value in rest.items() if value is not None}

    def unread(self) -> set[str]:
        """Returns the names of the unread fields that hold a value, here and further in."""
        own = {self._prefix + name for name, value in self._unread.items() if not is_empty(value)}
        return own.union(*(child.unread() for child in self._children))


def _in_ascii(number: str) -> str:
    """Replaces full-width characters and the typographic minus sign."""
    return unicodedata.normalize("NFKC", number).replace("\N{MINUS SIGN}", "-")


def is_empty(value: Any) -> bool:
    """Says whether a field holds nothing. Zero and false are values."""
    return value in (None, "", [], {})


def as_flag(value: Any) -> bool | None:
    """Returns the truth of a number or of a word such as `yes`, and None for anything else."""
    return value > 0 if isinstance(value, int | float) else _FLAGS.get(str(value).strip().lower())


def decode_json(given: Any) -> Any:
    """Decodes JSON text, which is how tables store lists and objects."""
    return parse_json(given) if isinstance(given, str) and given.strip() else given


def as_sources(given: Any) -> list[Any]:
    """Returns the pictures that a field lists. Hugging Face's datasets have `bytes` or a `path`."""
    if isinstance(given, str) and given.lstrip().startswith(("[", "{")):
        given = parse_json(given)
    listed = [] if is_empty(given) else given if isinstance(given, list) else [given]
    return [
        each.get("bytes") or each.get("path") or each.get("url") if isinstance(each, dict) else each
        for each in listed
    ]


def as_list(given: Any, name: str) -> list[Any]:
    """Returns a list, a lone object or the JSON text of either as a list."""
    value = decode_json(given) or []
    if not isinstance(value, list | dict):
        raise RecordError(f"bad_shape: {name} should be an object or a list")
    return value if isinstance(value, list) else [value]
