"""Finds the commands and the file names in a shell's text, as far as that can be done without running it."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field

_TOKEN = re.compile(
    r"""(?P<skipped> \\\n | \#[^\n]* | \d*[<>]&[\d-]+
                   | <<-?\s*['"]?(?P<end>\w+)['"]? (?=[^\n]*\n(?:.*?\n)??\s*(?P=end)\b) )
      | (?P<redirection> (?:\d*|&) (?:>>|>[|&]?|<) )
      | (?P<word> (?: \$\([^()]*\) | [^\s;&|<>()'"\\] | \\[^\n] | '[^']*' | "(?:[^"\\]|\\.)*" )+ )
      | (?P<separator> [;&|()\n] )""",
    re.VERBOSE | re.DOTALL,
)
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::?-([^}]*))?\})")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_BEFORE_A_COMMAND = ("if", "then", "else", "elif", "do", "while", "until", "!", "{", "exec", "export", "local", "time")
UNKNOWN = "\0"  # in place of a word that only the shell can work out


@dataclass(frozen=True)
class Word:
    value: str
    span: tuple[int, int]  # in the text
    redirection: str = ""  # the operator before it


@dataclass
class Command:
    words: list[Word] = field(default_factory=list)
    redirected: list[Word] = field(default_factory=list)


def _value(written: str, variables: dict[str, str]) -> str:
    def expand(found: re.Match[str]) -> str:
        return variables.get(found[1] or found[2]) or (UNKNOWN if found[3] is None else found[3])

    try:
        value = "".join(shlex.split(written))
    except ValueError:
        return UNKNOWN
    if not written.startswith("'"):
        value = _VARIABLE.sub(expand, re.sub(r"^~(?=/|$)", "$HOME", value))
    return UNKNOWN if re.search(r"[$`\0]", value) else value


def commands(text: str, variables: dict[str, str]) -> Iterator[Command]:
    """`variables` are the environment and the numbered arguments. Those that the text sets are added to a copy."""
    variables, command, redirection = dict(variables), Command(), ""
    position, document_end = 0, None
    while token := _TOKEN.search(text, position):
        position, document_end = token.end(), token["end"] or document_end
        if token["separator"]:
            yield command
            command, redirection = Command(), ""
            if document_end and token[0] == "\n":  # the lines of a here-document are no commands
                found = re.compile(rf"^\s*{document_end}\b", re.MULTILINE).search(text, position)
                position, document_end = found.end() if found else position, None
        elif token["redirection"]:
            redirection = token[0].lstrip("0123456789&")
        elif token["word"] and redirection:
            command.redirected.append(Word(_value(token[0], variables), token.span(), redirection))
            redirection = ""
        elif token["word"] and not command.words and (assigned := _ASSIGNMENT.fullmatch(token[0])):
            variables[assigned[1]] = _value(assigned[2], variables)
        elif token["word"] and (command.words or token[0] not in _BEFORE_A_COMMAND):
            command.words.append(Word(_value(token[0], variables), token.span()))
    yield command
