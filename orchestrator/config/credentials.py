"""Finds credentials in a script's arguments, and moves them into variables, which are never written to a file."""

import dataclasses
import os
import re
import shlex
from collections.abc import Iterator
from typing import Any

from orchestrator.config.side import Side
from orchestrator.errors import UsageError
from orchestrator.secrets import HIDDEN, SHORTEST, URL_PASSWORD, argument_variable

Span = tuple[int, int]

# These are matched against the end of a flag's name, in lower case and with `_` between its words.
_PASSWORD = re.compile(
    r"(password|passwd|passphrase|secret|api_?key|(^|_)(pwd|pat|auth|authorization|credentials?|webhook(_url)?))$"
)
_SERVICE_KEY = re.compile(
    r"(^|_)(access|secret|private|auth|license|account|client|app|service|subscription|encryption|signing"
    r"|hf|hub|wandb|comet|neptune|swanlab|openai|anthropic|aws|azure|s3)_key(_id)?$"
)
_TOKENIZERS_TOKEN = re.compile(
    r"(^|_)(pad|padding|bos|eos|eod|eot|unk|sep|cls|mask|start|end|stop|special|extra|sentinel|per|first|last|next"
    r"|max|min|new|image|img|video|audio|think|placeholder|initializer|instance|class|prefix|suffix|middle|response)"
    r"_?token$"
)
_KNOWN_FORM = re.compile(
    r"(?<![A-Za-z0-9])((?:hf|gh[pousr])_[A-Za-z0-9]{16,}|(?:github_pat|wandb_v1)_\w{16,}|(?:glpat|xox[abprs])-[\w-]{16,}"
    r"|sk-(?=[\w-]*[A-Za-z0-9]{12})[\w-]{16,}|(?:AKIA|ASIA)[A-Z0-9]{16}|AIza[\w-]{35}|eyJ[\w-]+\.eyJ[\w-]+\.[\w-]+)"
)
_BEARER = re.compile(r"\bBearer +([\w.~+/=-]{8,})")
_FLAG = re.compile(r"--?[A-Za-z][\w.-]*")
_ASSIGNMENT = re.compile(r"""[-+]*(?P<name>[\w.-]+)=(?P<quote>['"]?)(?P<value>.+)(?P=quote)""", re.DOTALL)
# Inside one argument: in a URL's query, a list of settings, or JSON.
_INNER = re.compile(r"""(?<![\w.-])(?=(?P<name>[\w.-]+)(?:=|["']: *["'])(?P<value>[^\s&,;"']+))""")
_SWITCH_OR_PLACEHOLDER = re.compile(r"true|false|yes|no|none|null|-[a-z]{1,7}|\{\w+\}.*|\$\{.*", re.IGNORECASE)
_PIECE_OF_VOCABULARY = re.compile(r"<.*>|\[.*\]|\d{1,7}")
_FIELD = re.compile(r"[a-z_.]+")
_RANDOM = re.compile(r"(?=[A-Za-z]*\d)[A-Za-z0-9]{16}")


def _is_credential(flag: str, value: str) -> bool:
    name = re.sub(r"[-.]|(?<=[a-z])(?=[A-Z])", "_", flag.lstrip("-+")).lower()
    is_token = name.endswith("token") and not _TOKENIZERS_TOKEN.search(name)
    if not value or _SWITCH_OR_PLACEHOLDER.fullmatch(value):
        return False
    if _PASSWORD.search(name) or _SERVICE_KEY.search(name):
        named = True
    elif is_token:
        named = value == HIDDEN or not _PIECE_OF_VOCABULARY.fullmatch(value)
    elif name == "key":
        named = len(value) >= SHORTEST and not _FIELD.fullmatch(value)
    else:  # most keys, such as `--text_key`, name a column
        named = name.endswith("_key") and (value == HIDDEN or bool(_RANDOM.search(value)))
    return named and not os.path.lexists(value)


def _spans(before: str, argument: str) -> Iterator[Span]:
    """Where an argument holds credentials. `before` is the argument before it."""
    if _FLAG.fullmatch(before) and not argument.startswith("--") and _is_credential(before, argument):
        yield 0, len(argument)
    for found in (_ASSIGNMENT.fullmatch(argument), *_INNER.finditer(argument)):
        if found and _is_credential(found["name"], found["value"]):
            yield found.span("value")
    for pattern in (_KNOWN_FORM, URL_PASSWORD, _BEARER):
        for found in pattern.finditer(argument):
            if not _SWITCH_OR_PLACEHOLDER.fullmatch(found[1]):
                yield found.span(1)


def _all_spans(arguments: list[str]) -> list[list[Span]]:
    return [list(_spans(before, argument)) for before, argument in zip(["", *arguments], arguments, strict=False)]


def find_credentials(arguments: list[str]) -> list[str]:
    """The credentials among a script's arguments, the longest first."""
    by_argument = zip(arguments, _all_spans(arguments), strict=True)
    found = {argument[start:end] for argument, spans in by_argument for start, end in spans}
    return sorted(found, key=len, reverse=True)


def _merged(spans: list[Span]) -> list[Span]:
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start < merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged


def _take_out(arguments: list[str]) -> tuple[list[str], list[str]]:
    """The arguments with `<hidden>` for each credential, and what each `<hidden>` among them stands for."""
    credentials = find_credentials(arguments)
    if not credentials:
        return arguments, []
    anywhere = [HIDDEN, *(credential for credential in credentials if len(credential) >= SHORTEST)]
    hidden, values = [], []
    for argument, spans in zip(arguments, _all_spans(arguments), strict=True):
        spans += [found.span() for value in anywhere for found in re.finditer(re.escape(value), argument)]
        kept, position = [], 0
        for start, end in _merged(spans):
            kept.append(argument[position:start])
            values.append(argument[start:end])
            position = end
        hidden.append(HIDDEN.join([*kept, argument[position:]]))
    return hidden, values


def _split(line: str) -> list[str]:
    try:
        return shlex.split(line)
    except ValueError:  # planning refuses it, and `--cfg job` must still hide what it holds
        return line.split()


def replace_credentials(text: str, credentials: list[str]) -> str:
    for credential in credentials:
        text = text.replace(credential, HIDDEN)
    return text


def hide_in_arguments(arguments: Any) -> Any:
    """A value of `recipe.args`, which is a list or one line, as it may be shown."""
    if isinstance(arguments, list):
        hidden, values = _take_out([str(argument) for argument in arguments])
        return hidden if values else arguments
    if not isinstance(arguments, str):
        return arguments
    hidden, _ = _take_out(_split(arguments))
    as_typed = replace_credentials(arguments, find_credentials(_split(arguments)))
    return as_typed if _split(as_typed) == hidden else shlex.join(hidden)


def hide_in_message(message: str) -> str:
    """An error's message without the credentials of any arguments that it quotes."""
    words = re.split(r"""[\s,\[\]'"]+|(?<=args=)|(?<=command=)""", message)
    return replace_credentials(message, [found for found in find_credentials(words) if len(found) >= SHORTEST])


def move_credentials(side: Side) -> Side:
    """The side with the credentials of its arguments in its `env`. A rank puts them back."""
    resuming = side.recipe.resume_args
    if find_credentials(_split(resuming) if isinstance(resuming, str) else resuming):
        raise UsageError("recipe.resume_args holds a credential. Give it in recipe.args, which a resumed run gets too.")
    values: list[str] = []
    hidden: dict[str, Any] = {}
    for key, arguments in (("command", side.recipe.command), ("args", side.recipe.args)):
        words = _split(arguments) if isinstance(arguments, str) else arguments
        if HIDDEN in find_credentials(words):
            raise UsageError(f"recipe.{key} has {HIDDEN} where a credential was left out. Write the credential there.")
        values += _take_out(words)[1]
        hidden[key] = hide_in_arguments(arguments)
    if not values:
        return side
    variables = {argument_variable(number): value for number, value in enumerate(values, start=1)}
    recipe = dataclasses.replace(side.recipe, **hidden)
    return dataclasses.replace(side, recipe=recipe, env=side.env | variables)
