"""Reading users' text files as they are really saved: byte-order marks, UTF-16, any line ending."""

import codecs
from collections.abc import Iterator
from pathlib import Path

from orchestrator.errors import UsageError

MAX_LINE = 64 * 2**20


def _encoding(head: bytes) -> str:
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    return "utf-8-sig"


def read_lines(path: Path) -> Iterator[str]:
    """The file's lines without their endings, read lazily."""
    try:
        with path.open("rb") as raw:
            encoding = _encoding(raw.read(4))
        with path.open(encoding=encoding) as file:
            while line := file.readline(MAX_LINE):
                if "\0" in line:
                    raise UsageError(f"{path} is not a text file. Save it as UTF-8 text.")
                if len(line) == MAX_LINE:
                    raise UsageError(f"{path} has a line of more than {MAX_LINE:,} characters. Split it.")
                yield line.rstrip("\n")
    except UnicodeError:
        raise UsageError(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None


def read_text(path: Path) -> str:
    return "\n".join(read_lines(path)) + "\n"
