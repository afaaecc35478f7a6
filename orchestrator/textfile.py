"""Reading users' text files as they are really saved: byte-order marks, UTF-16, any line ending."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from orchestrator.errors import UsageError

MAX_LINE = 64 * 2**20
MAX_BYTES = 512 * 2**20
_MARK = "\ufeff"  # starts a line wherever files that each had one were joined
# Any other is a guess from NUL bytes, which would let a binary file pass for text.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-32")


def _pieces(path: Path, read: Callable[[IO[str]], str], errors: str = "strict") -> Iterator[str]:
    try:
        with path.open("rb") as raw:
            encoding = json.detect_encoding(raw.read(4))
        with path.open(encoding=encoding, errors=errors) as file:
            while piece := read(file):
                if encoding not in _ENCODINGS or (errors == "strict" and "\0" in piece):
                    raise UsageError(f"{path} is not a text file. Save it as UTF-8 text.")
                yield piece
    except UnicodeError:
        raise UsageError(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None


def read_lines(path: Path) -> Iterator[str]:
    """The file's lines without their endings, read lazily."""
    for line in _pieces(path, lambda file: file.readline(MAX_LINE)):
        if len(line) == MAX_LINE:
            raise UsageError(f"{path} has a line of more than {MAX_LINE:,} characters. Split it.")
        yield line.rstrip("\n").removeprefix(_MARK)


def read_start(path: Path) -> str:
    """The first few thousand characters."""
    return next(_pieces(path, lambda file: file.read(4096)), "")


def read_text(path: Path, errors: str = "strict") -> str:
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise UsageError(f"{path} is over the limit of {MAX_BYTES // 2**20} MiB for a file that is read whole.")
    text = "".join(_pieces(path, lambda file: file.read(2**20), errors))
    return text.replace(f"\n{_MARK}", "\n").removesuffix("\n") + "\n"
