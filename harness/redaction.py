"""Finds credentials and hides them. Everything that a run records or prints goes through `redact`."""

import os
import re
from collections.abc import Iterator, Mapping
from functools import cache, partial
from typing import Any

HIDDEN = "REDACTED"

_SHORTEST = 8  # a shorter secret is hidden only beside its name, since other text holds it by chance
_CERTAIN_WORD = (
    r"(?:api|access|private|secret)[_-]?key|secret|pass(?:w(?:or)?d|phrase)"
    r"|(?:hf|hub|auth|access|api|github|bearer|refresh)[_-]?token"
)
_SECRET_WORD = rf"{_CERTAIN_WORD}|token"  # in this field, most other tokens are a vocabulary's
_ANY_WORD = rf"{_SECRET_WORD}|key|auth|authorization|credentials?"  # these count only if the value looks random
_CERTAIN_NAME = re.compile(rf"(?:{_CERTAIN_WORD}|^token)$", re.IGNORECASE)
_DOUBTFUL_NAME = re.compile(rf"(?:^|[_-])(?:{_ANY_WORD})(?:[_-]|$)", re.IGNORECASE)
_SECRET_VARIABLE = re.compile(rf"(?:^|_)(?:{_CERTAIN_WORD}|credentials?)(?:_|$)(?!PATH|FILE|DIR|NAME)", re.IGNORECASE)
_VOCABULARY_NAME = re.compile(r"(?:^|_)(?:[be]o[stdm]|pad|unk|sep|cls|mask|stop|special)_?token$", re.IGNORECASE)
# A special token, a placeholder, a path, a switch, or punctuation.
_NO_SECRET = re.compile(r"<.*>|\[.*\]|\$?\{.*|\$[A-Z_]+|(?:~|\.\.?)/.*|.*\.json|[Tt]rue|[Ff]alse|null|None|\W*")
_PLAIN = re.compile(r"[a-z_]{1,15}|[\d.]{1,7}(?:/.*)?|.{1,7}")  # a word or a number

_ASSIGNMENT = re.compile(
    rf"""(?P<keep>(?<![\w/-])(?P<name>[\w-]{{0,40}}?(?:{_ANY_WORD}))
    (?P<sign>(?::\ str)?["'\]]{{0,2}}\ {{0,40}}[:=]\ ?|["'],\ ?(?=["']))  # or a default, as in getenv("KEY", "...")
    (?:[bfr]?(?P<quote>["']))?)
    (?P<value>(?(quote)[^"'\n]++|[\w+/=.~!@#$%^*-]++(?![(\[{{])))""",
    re.IGNORECASE | re.VERBOSE,
)
# `value` is hidden wherever these match.
_CERTAIN = [
    r"""(?P<keep>://)(?![a-z._-]{1,15}@[^/\s@]*(?:[/\s]|$))(?P<value>[^/\s{}"]{1,512})(?=@)""",  # but not git@host
    rf"(?i)(?P<keep>[?&](?:[\w-]{{0,40}}[_-])?(?:{_ANY_WORD}|sig(?:nature)?|jwt)=)"
    r"""(?P<value>[^&#\s"'<>,\]{})$]+)""",  # in a URL's query
    r"(?P<keep>\b)(?P<value>(?:hf|gh[pousr])_[A-Za-z0-9]{30,}|A[KS]IA[A-Z0-9]{16}|AIza[\w-]{35})",
    r"(?P<keep>\b)(?P<value>eyJ[\w-]{10,}\.eyJ[\w-]{10,}\.[\w-]+)",  # a JSON Web Token
    r"(?P<keep>hooks\.slack\.com/services/|discord\.com/api/webhooks/)(?P<value>[\w/-]+)",
    r"(?s)(?P<keep>-----BEGIN [A-Z ]*PRIVATE KEY-----)(?=.{0,200}?[A-Za-z0-9+/]{40})(?P<value>.*?)(?=-----END|\Z)",
]
# Names of files and ordinary words begin like these too, so `value` must also look random, or mix its cases.
_IF_RANDOM = [
    r"(?P<keep>(?<![\w-]))(?P<value>sk-[\w-]{20,}+)(?!/|\.\w)",
    r"(?P<keep>\b)(?P<value>(?:wandb_v1_|github_pat_|glpat-|xox[abprs]-)[\w-]{20,})",
    rf"(?P<keep>(?:Bearer|: Basic|wandb login|--[\w-]{{0,40}}(?:{_SECRET_WORD})) )(?P<value>[\w+/=.~-]{{8,}})",
]
_MIXED_CASE = re.compile(r"[a-z][A-Z]|[A-Z]{2}[a-z]")
_PYTHON_DIFF = re.compile(r'diff --git .*\.py"?$', re.MULTILINE)

_remembered: set[str] = set()


def redact(value: Any) -> Any:
    """A copy of text, or of plain containers, with `HIDDEN` in place of each secret."""
    if isinstance(value, dict):
        return {key: HIDDEN if _is_secret(key, item) else redact(item) for key, item in value.items()}
    if isinstance(value, list):
        return [redact(item) for item in value]
    return _redact_text(value) if isinstance(value, str) else value


def redact_diff(diff: str) -> str:
    """In Python files `password = args.password` is code, and must stay as it is for `git apply`."""
    files = re.split(r"(?m)^(?=diff --git )", diff)
    return "".join(_redact_text(file, is_python=_PYTHON_DIFF.match(file) is not None) for file in files)


def remember(settings: Mapping[str, Any]) -> None:
    """From now on, hide this config's secrets also where they stand without their key, as in an error's text."""
    _remembered.update(secret for secret in _secrets_in(settings) if len(secret) >= _SHORTEST)


def could_be(recorded: Any, value: Any) -> bool:
    """Whether `recorded` is `value` with parts of it hidden, or with none."""
    if isinstance(recorded, list) and isinstance(value, list):
        return len(recorded) == len(value) and all(map(could_be, recorded, value))
    if isinstance(recorded, str) and HIDDEN in recorded and value is not None:
        return re.fullmatch(".+".join(map(re.escape, recorded.split(HIDDEN))), str(value), re.DOTALL) is not None
    return recorded == value


def _redact_text(text: str, *, is_python: bool = False) -> str:
    variables = (value for name, value in os.environ.items() if _is_secret_variable(name, value))
    for secret in sorted({*_remembered, *variables}, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    for shape in _CERTAIN:
        text = re.sub(shape, rf"\g<keep>{HIDDEN}", text)
    for shape in _IF_RANDOM:
        text = re.sub(shape, _redact_if_random, text)
    return _ASSIGNMENT.sub(partial(_redact_assignment, is_python=is_python), text)


def _redact_if_random(match: re.Match[str]) -> str:
    return _hidden_if(_looks_random(match["value"]) or _MIXED_CASE.search(match["value"]) is not None, match)


def _redact_assignment(match: re.Match[str], *, is_python: bool) -> str:
    name, sign, value = match["name"], match["sign"], match["value"]
    if is_python and not match["quote"]:  # an expression, unless it stands in a comment or a longer string
        return _hidden_if(_looks_random(value) and not value.replace(".", "").replace("_", "").isalpha(), match)
    if "," in sign:  # perhaps just a list of names
        return _hidden_if(_looks_random(value) and _is_secret(name, value), match)
    if sign == "=" and not is_python:  # an override
        return _hidden_if(_is_secret(name, value), match)
    is_prose = " " in value or (not match["quote"] and len(value) < _SHORTEST)
    is_word = name.lower() == "token" and _PLAIN.fullmatch(value)
    return _hidden_if(_is_secret(name, value) and not (is_prose or is_word), match)


def _hidden_if(is_secret: bool, match: re.Match[str]) -> str:
    return match["keep"] + HIDDEN if is_secret else match[0]


def _is_secret(name: Any, value: Any) -> bool:
    if type(value) not in (str, int) or not isinstance(name, str):
        return False
    if _NO_SECRET.fullmatch(text := str(value)) or (isinstance(value, int) and len(text) < _SHORTEST):
        return False
    if _CERTAIN_NAME.search(name):
        return True
    if name.lower().endswith("token"):
        return not (_VOCABULARY_NAME.search(name) or _PLAIN.fullmatch(text))
    return isinstance(value, str) and _DOUBTFUL_NAME.search(name) is not None and _looks_random(text)


def _looks_random(text: str) -> bool:
    """It has a long unbroken run, or a shorter one that keeps switching between letters and digits."""
    runs = re.findall(r"[A-Za-z0-9]{12,}", text)
    return any(len(run) >= 20 or len(re.findall(r"\D\d|\d\D", run)) >= 3 for run in runs)


@cache
def _is_secret_variable(name: str, value: str) -> bool:
    is_long_key = name.endswith("_KEY") and len(value) >= 2 * _SHORTEST
    is_named_so = is_long_key or name.endswith("TOKEN") or _SECRET_VARIABLE.search(name) is not None
    is_excluded = len(value) < _SHORTEST or value.startswith("/") or _NO_SECRET.fullmatch(value)
    return not (is_excluded or _VOCABULARY_NAME.search(name)) and (is_named_so or _is_secret(name, value))


def _secrets_in(node: Any, name: Any = None) -> Iterator[str]:
    if isinstance(node, Mapping):
        for key, item in node.items():
            yield from _secrets_in(item, key)
    elif isinstance(node, list):
        for item in node:
            yield from _secrets_in(item, name)
    elif _is_secret(name, node):
        yield str(node)
