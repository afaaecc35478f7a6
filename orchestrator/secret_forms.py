"""What a secret looks like: by the name that it is given, or by its own form. `secrets.py` hides what this finds."""

import os
import re
from collections.abc import Iterator

HIDDEN = "<hidden>"
Span = tuple[int, int]

_lstat = os.lstat  # as it is before a rank wraps it, which would note a secret as a path that the run looked for

# These are matched against the end of a name, in lower case and with `_` between its words.
_SURE_NAME = re.compile(
    r"(password|passwd|passphrase|secret|apikey"
    r"|(^|_)(access|secret|private|auth|api|license|account|client|app|service|subscription|encryption|signing|hf|hub"
    r"|wandb|comet|neptune|swanlab|mlflow|openai|anthropic|aws|azure|s3|github|gitlab|slack)_?(key(_id)?|token)"
    r"|(^|_)(db|database|sql|mysql|pg|postgres|redis|mongo|smtp|mail|ftp|ssh|proxy|admin|root|user|login|auth|store)"
    r"_?(pass|pwd?))$"
)
_LIKELY_NAME = re.compile(r"(^|_)(pwd|pat|auth|authorization|credentials?|webhook(_url)?|cookie)$")
_POSSIBLE_NAME = re.compile(r"(^|_)(key|pass|pw|sig|signature)$")
_OTHER_KEY = re.compile(r"(^|_)(cache|run|hash|sort|partition|public|idempotency)_key$")
_TOKENIZERS_TOKEN = re.compile(
    r"(^|_)(pad|padding|bos|eos|eod|eot|unk|sep|cls|mask|start|end|stop|special|extra|sentinel|per|first|last|next"
    r"|max|min|new|image|img|video|audio|think|placeholder|initializer|instance|class|prefix|suffix|middle|response)"
    r"_?token$"
)
# A variable's name may go on after the telling word, as in HF_TOKEN_2.
_VARIABLE_NAME = re.compile(
    r"(^|_)([a-z0-9]*(token|secrets?|password)|pass(wd|phrase)?|pat|credentials?|(api)?key|auth(orization)?|webhook)($|_)"
)

_NO_VALUE = re.compile(
    r"(?i:true|false|yes|no|on|off|none|null|(en|dis)abled|required|auto|str|bool)|-[a-z]{1,7}|\*+|\.\.\."
    r"|\{\w+\}.*|\$([{(].*|[A-Z_]*)|<[A-Z_]+>"  # placeholders
)
_NUMBER = re.compile(r"[-+]?(\d{1,12}|\d*\.\d+([eE][-+]?\d+)?[a-z%/]*|\d[eE][-+]?\d+)")
_PIECE_OF_VOCABULARY = re.compile(r"<.*>|\[.*\]")
_FIELD = re.compile(r"[a-z_.]{1,24}")
_WORD = re.compile(
    r"\d{0,4}([a-z]*\d{0,4}[a-z]?|[A-Z]*\d{0,4}[A-Z]?)|([A-Z]{0,4}|[a-z]+)([A-Z][a-z]{2,}(\d{1,3}d?)?)+[A-Z]{0,3}"
)

# Each pattern comes with pieces of text of which a match holds one. Looking for those first is many times faster.
_FORMS = {
    ("hf_", "ghp_", "gho_", "ghu_", "ghs_", "ghr_", "github_pat_", "wandb_v1_", "glpat-", "xox", "sk-"): re.compile(
        r"(?<![A-Za-z0-9])((?:hf|gh[pousr])_[A-Za-z0-9]{16,}|(?:github_pat|wandb_v1)_\w{16,}"
        r"|(?:glpat|xox[abprs])-[\w-]{16,}|sk-(?=[\w-]{0,200}[A-Za-z0-9]{12})[\w-]{16,})"
    ),
    ("akia", "asia", "aiza", "ya29.", "eyj"): re.compile(
        r"(?<![A-Za-z0-9])((?:AKIA|ASIA)[A-Z0-9]{16}|AIza[\w-]{35}|ya29\.[\w-]{20,}|eyJ[\w-]+\.eyJ[\w-]+\.[\w-]+)"
    ),
    ("://",): re.compile(r"""://[^/\s:@'"]{0,256}:([^/\s'"]{1,512})@(?!sha256:)"""),
    ("hooks.slack.com", "/api/webhooks/", "api.telegram.org"): re.compile(
        r"(?:hooks\.slack\.com/services/|/api/webhooks/\d+/|api\.telegram\.org/bot)([\w/:-]{16,})"
    ),
    ("bearer ",): re.compile(r"\bBearer +(?![a-z]+\b(?!-))([\w.~+/=-]{8,})"),
    ("private key-----",): re.compile(r"BEGIN [A-Z ]{0,20}PRIVATE KEY-----((?:\s|\\n)[\w+/=\s\\]{16,8192})"),
}
_URL_USER = re.compile(r"https?://([\w.~%-]{8,256})(?::[^/\s@]{0,512})?@")  # a token in place of a user's name
_ENDINGS = (
    *("token", "key", "key_id", "password", "passwd", "passphrase", "pass", "pwd", "pw", "pat", "secret", "auth"),
    *("authorization", "credential", "credentials", "webhook", "webhook_url", "sig", "signature", "cookie"),
)
_AFTER_A_NAME = re.compile(
    r"""(?P<separator>\\?["']?(?:[ \t]*[=:][ \t]*|,[ ]?|[ ]))"""
    r"""(?:\\?(?P<quote>["'])(?:(?:Bearer|Basic|Token) )?(?P<quoted>[^\n]{1,4096}?)\\?(?P=quote)"""
    r"""|(?:(?:Bearer|Basic|Token) )?(?P<bare>[^\s&,;"'`\\()\[\]{}=\x1b][^\s&,;"'`\\()\[\]{}\x1b]{0,4096}))"""
)
_ENDS_OF_NAMES = [re.compile(rf"""{ending}(?=[\\"' \t=:,])""") for ending in _ENDINGS]  # one pattern would be slow
_NAME_BACKWARDS = re.compile(r"[\w.-]*")
_CODE = re.compile(rf"([a-z_]+\.)*_?(([a-z]+_)*({'|'.join(_ENDINGS)})|[A-Z_]*({'|'.join(_ENDINGS).upper()}))")
_ASCII_LOWER = str.maketrans("ABCDEFGHIJKLMNOPQRSTUVWXYZ", "abcdefghijklmnopqrstuvwxyz")
_FLAG = re.compile(r"--?[A-Za-z][\w.-]*")
_ASSIGNMENT = re.compile(r"""[-+]*(?P<name>[\w.-]+)=(?P<quote>['"]?)(?P<value>.+)(?P=quote)""", re.DOTALL)


def _in_snake_case(name: str) -> str:
    return re.sub(r"[-.]|(?<=[a-z])(?=[A-Z])", "_", name.lstrip("-+")).lower()


def _looks_random(value: str) -> bool:
    """Whether it is no number, and no name such as `layers.0.fc1` or `Qwen2ForCausalLM`."""
    if len(value) < 8 or not value.isascii() or " " in value or _NUMBER.fullmatch(value):
        return False
    return any(len(part) > 5 and not _WORD.fullmatch(part) for part in re.split(r"[\W_]", value))


def _is_harmless(value: str) -> bool:
    """Whether it is a switch, a placeholder or a path, whatever its name."""
    if not value or _NO_VALUE.fullmatch(value):
        return True
    if value.startswith(("/", "./", "../", "~/")) and not _looks_random(value):
        return True
    try:
        return bool(_lstat(value))
    except (OSError, ValueError):
        return False


def is_credential(name: str, value: str, *, in_prose: bool = False) -> bool:
    """Whether a flag or a setting with this name and this value is a secret. Prose needs more evidence."""
    name = _in_snake_case(name)
    if _SURE_NAME.search(name):
        found = True
    elif _LIKELY_NAME.search(name):
        found = not in_prose or _looks_random(value)
    elif name.endswith("token") and not _TOKENIZERS_TOKEN.search(name):
        is_text = _PIECE_OF_VOCABULARY.fullmatch(value) or _NUMBER.fullmatch(value)
        is_long = len(value) >= 16 and value.isascii() and " " not in value and not value.isalpha()
        found = value == HIDDEN or (not is_text and (not in_prose or is_long or _looks_random(value)))
    elif _POSSIBLE_NAME.search(name) and not _OTHER_KEY.search(name):  # most keys name a column or a tensor
        is_long = name == "key" and len(value) >= 16 and not in_prose and not re.search(r"[._]", value)
        found = value == HIDDEN or is_long or _looks_random(value)
    else:
        found = False
    return found and not _is_harmless(value)


def is_credential_variable(name: str, value: str) -> bool:
    if is_credential(name, value):
        return name not in ("PWD", "OLDPWD")
    if not _VARIABLE_NAME.search(name.lower()) or _TOKENIZERS_TOKEN.search(name.lower()):
        return False
    is_setting = _FIELD.fullmatch(value) or _NUMBER.fullmatch(value) or _PIECE_OF_VOCABULARY.fullmatch(value)
    return value == HIDDEN or not (is_setting or _is_harmless(value))


def _named_values(text: str, lower: str) -> Iterator[Span]:
    """As in `api_key=X`, `"api_key": "X"`, `--api-key X` and `'--api-key', 'X'`."""
    for ending in (found for pattern in _ENDS_OF_NAMES for found in pattern.finditer(lower)):
        if not (found := _AFTER_A_NAME.match(text, ending.end())):
            continue
        backwards = _NAME_BACKWARDS.match(text[max(0, ending.end() - 80) : ending.end()][::-1])
        name, separator = backwards[0][::-1] if backwards else "", found["separator"]
        is_flag, part = name.startswith("--"), "quoted" if found["quote"] else "bare"
        value, rest = found[part], text[found.end() : found.end() + 2]
        if not (is_flag or "=" in separator or ":" in separator) or value.startswith(("--", HIDDEN)):
            if value == HIDDEN and is_credential(name, value):
                yield found.span(part)
            continue
        if part == "bare":
            is_code = rest.startswith(("(", "[")) or _CODE.fullmatch(value)
            is_sentence = separator[-1] == " " and value.isalpha() and re.fullmatch(r" [A-Za-z]", rest)
            if is_code or (is_sentence and not _looks_random(value)):
                continue
        in_query = text.endswith(("?", "&"), 0, ending.end() - len(name))
        if is_credential(name, value, in_prose=not (is_flag or in_query)):
            yield found.span(part)


def in_text(text: str) -> Iterator[Span]:
    """Where any text holds what looks like a secret. The places may overlap."""
    lower = text.lower() if text.isascii() else text.translate(_ASCII_LOWER)
    for pieces, pattern in _FORMS.items():
        if any(piece in lower for piece in pieces):
            yield from (found.span(1) for found in pattern.finditer(text) if not _NO_VALUE.fullmatch(found[1]))
    if "://" in text:
        yield from (found.span(1) for found in _URL_USER.finditer(text) if _looks_random(found[1]))
    if any(ending in lower for ending in _ENDINGS):
        yield from _named_values(text, lower)


def in_argument(before: str, argument: str) -> Iterator[Span]:
    """Where a word of a command line holds secrets. `before` is the word before it."""
    if _FLAG.fullmatch(before) and not argument.startswith("--") and is_credential(before, argument):
        yield 0, len(argument)
    if (found := _ASSIGNMENT.fullmatch(argument)) and is_credential(found["name"], found["value"]):
        yield found.span("value")
    yield from in_text(argument)
