"""Named numbers in a line of console output, such as `loss: 3.14` or `'step': 12`."""

import re
from collections import Counter
from collections.abc import Iterable

from orchestrator.logs.console_formats import NUMBER

_SEPARATOR = r"""['"]?(?: ?\([a-z ]*\))?[ \t]*[:=]?[ \t]*"""
_VALUE = rf"""{_SEPARATOR}['"]?(?:tensor\(\[?|np\.float\d+\()?({NUMBER})(?![\w%]|\.\d)"""
_COUNT = rf"""{_SEPARATOR}[\['"#(]? *(\d{{1,3}}(?:,\d{{3}})+(?![.\d])|\d+)(?![\da-z%]|\.\d*[1-9])"""
# Words that make another quantity of the loss that they stand before.
_QUALIFIERS = (
    "train|training|lm|val|valid|validation|eval|evaluation|test|avg|average|mean|total|running|smoothed|aux|z|best"
)
_NAMED_NUMBER = re.compile(rf"(?<![\w/])((?:(?:{_QUALIFIERS}) )?[a-z][\w/]*?){_VALUE}")


def _name(name: str, longer_names: Iterable[str] = ()) -> str:
    """An expression for the whole name. Its text comes first, which lets the search skip ahead quickly."""
    text = re.escape(name)
    others = "".join(f"(?<!{re.escape(other)})" for other in longer_names if other.endswith((f" {name}", f"/{name}")))
    return rf"{text}(?<!\w{text}){others}(?!\w)"


def value_field(name: str, other_names: Iterable[str] = ()) -> re.Pattern[str]:
    """Finds the number of this name, and not that of another name which ends in it."""
    return re.compile(_name(name, other_names) + _VALUE)


def count_field(name: str) -> re.Pattern[str]:
    """Finds the whole number of this name. A rate or a share, as in `ms/step 31` or `steps: 12%`, is not one."""
    return re.compile(_name(name, [f"{word}{name}" for word in ("s/", "sec/", "time/", "per ")]) + _COUNT)


def field_texts(field: re.Pattern[str], lines: Iterable[str]) -> list[str | None]:
    return [found and found[1] for found in map(field.search, lines)]


def field_names(lines: Iterable[str]) -> Counter[str]:
    """The names that have a number, with how often they do."""
    return Counter(found[1] for line in lines for found in _NAMED_NUMBER.finditer(line))
