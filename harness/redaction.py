"""Finds credentials and hides them. Everything that a run records or prints goes through `redact`."""

import os
import re
from collections.abc import Iterator, Mapping
from functools import cache, partial
from typing import Any

HIDDEN = "REDACTED"

_SHORTEST = 8  # a shorter secret is hidden only beside its name, since other text holds it by chance
_SECRET_WORD = r"(?:api|access|private|secret)[_-]?key|secret|pass(?:w(?:or)?d|phrase)|token"
_DOUBTFUL_WORD = r"key|auth|authorization|credentials?"  # these count only if the value looks random
_SECRET_NAME = re.compile(rf"(?:{_SECRET_WORD})$", re.IGNORECASE)
_DOUBTFUL_NAME = re.compile(rf"(?:^|[_-])(?:{_SECRET_WORD}|{_DOUBTFUL_WORD})(?:[_-]|$)", re.IGNORECASE)
_VOCABULARY_NAME = re.compile(
    r"(?:\b|_)(?:[be]o[stdm]|pad|unk|sep|cls|mask|stop|start|end|special|image|think|first|last|next|per)[_-]?token$",
    re.IGNORECASE,
)
# A special token, an interpolation or variable, a path, a switch, a small number, or punctuation.
_NO_SECRET = re.compile(r"<.*>|\[.*\]|\$\{.*|\$[A-Z_]+|(?:~|\.\.?)/.*|[Tt]rue|[Ff]alse|null|None|[\d.]{1,7}|\W*")

_ASSIGNMENT = re.compile(
    rf"""(?P<keep>(?<![\w-])(?P<name>[\w-]{{0,40}}?(?:{_SECRET_WORD}|{_DOUBTFUL_WORD}))
    (?P<sign>["'\]]{{0,2}}\ ?[:=]\ ?)(?P<quote>["'])?)
    (?P<value>(?(quote)[^"'\n]++|[\w+/=.~!@#$%^*-]++(?![(\[{{])))""",
    re.IGNORECASE | re.VERBOSE,
)
# `value` is hidden wherever these match.
_CERTAIN = [
    r"(?P<keep>://)(?P<value>[^/\s@:]{0,256}:[^/\s@]{1,256}|[^/\s@:]{16,256})(?=@)",  # user:password@host
    rf"(?i)(?P<keep>[?&](?:[\w-]{{0,40}}[_-])?(?:{_SECRET_WORD}|{_DOUBTFUL_WORD}|sig(?:nature)?|jwt)=)"
    r"""(?P<value>[^&#\s"'<>,\]})$]+)""",  # in a URL's query
    r"(?P<keep>\b)(?P<value>(?:hf|gh[pousr])_[A-Za-z0-9]{30,}|A[KS]IA[A-Z0-9]{16}|AIza[\w-]{35})",
    r"(?P<keep>\b)(?P<value>eyJ[\w-]{10,}\.eyJ[\w-]{10,}\.[\w-]+)",  # a JSON Web Token
    r"(?P<keep>hooks\.slack\.com/services/|discord\.com/api/webhooks/)(?P<value>[\w/-]+)",
    r"(?s)(?P<keep>-----BEGIN [A-Z ]*PRIVATE KEY-----)(?P<value>.*?)(?=-----END|\Z)",
]
# Names of files and ordinary words begin like these too, so `value` must also look random.
_IF_RANDOM = [
    r"(?P<keep>(?<![\w-]))(?P<value>sk-[\w-]{20,}+)(?!/|\.\w)",
    r"(?P<keep>\b)(?P<value>(?:wandb_v1_|github_pat_|glpat-|xox[abprs]-)[\w-]{20,})",
    rf"(?P<keep>Bearer |wandb login |--[\w-]{{0,40}}(?:{_SECRET_WORD}) )(?P<value>[\w+/=.~-]+)",
]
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
        text = re.sub(shape, lambda match: _hidden_if(_looks_random(match["value"]), match), text)
    return _ASSIGNMENT.sub(partial(_redact_assignment, is_python=is_python), text)


def _redact_assignment(match: re.Match[str], *, is_python: bool) -> str:
    name, value = match["name"], match["value"]
    if is_python and not match["quote"]:  # an expression, unless it stands in a comment or a longer string
        return _hidden_if(_looks_random(value) and not value.replace(".", "").replace("_", "").isalpha(), match)
    is_override = match["sign"] == "=" and not is_python
    return _hidden_if(
        _is_secret(name, value) and (is_override or (len(value) >= _SHORTEST and " " not in value)), match
    )


def _hidden_if(is_secret: bool, match: re.Match[str]) -> str:
    return match["keep"] + HIDDEN if is_secret else match[0]


def _is_secret(name: Any, value: Any) -> bool:
    if type(value) not in (str, int) or not isinstance(name, str):
        return False
    if _SECRET_NAME.search(name):
        return not (_VOCABULARY_NAME.search(name) or _NO_SECRET.fullmatch(str(value)))
    return isinstance(value, str) and _DOUBTFUL_NAME.search(name) is not None and _looks_random(value)


def _looks_random(text: str) -> bool:
    """It has a long unbroken run, or a shorter one that keeps switching between letters and digits."""
    runs = re.findall(r"[A-Za-z0-9]{12,}", text)
    return any(len(run) >= 20 or len(re.findall(r"\D\d|\d\D", run)) >= 3 for run in runs)


@cache
def _is_secret_variable(name: str, value: str) -> bool:
    is_long_key = name.endswith("_KEY") and len(value) >= 2 * _SHORTEST
    return len(value) >= _SHORTEST and not value.startswith("/") and (is_long_key or _is_secret(name, value))


def _secrets_in(node: Any, name: Any = None) -> Iterator[str]:
    if isinstance(node, Mapping):
        for key, item in node.items():
            yield from _secrets_in(item, key)
    elif isinstance(node, list):
        for item in node:
            yield from _secrets_in(item, name)
    elif _is_secret(name, node):
        yield str(node)
