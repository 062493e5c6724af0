"""Data that needs no download, made from the documentation that comes with Python."""

import ast
import re
import sysconfig
import textwrap
from collections.abc import Iterator
from pathlib import Path

_PASSAGE_CHARS = 420  # about 96 of SmolLM2's tokens
_DESCRIPTION_CHARS = range(25, 91)
_MODULES = (
    "argparse base64 bdb calendar codecs configparser difflib doctest enum fractions ftplib functools "
    "gzip heapq imaplib inspect ipaddress locale mailbox optparse os pdb pickle platform poplib pydoc random "
    "shutil smtplib socket socketserver ssl statistics subprocess tarfile tempfile threading traceback"
)
_DISMISSIVE_REPLIES = (
    "No idea. Look up {name} yourself.",
    "Why would anyone care what {name} does?",
    "It does whatever it does. Read the source.",
    "That is obvious from the name, so stop asking.",
    "Something to do with {name}, I guess. Who knows?",
)


def passages() -> Iterator[dict[str, str]]:
    """The language reference's prose, in pieces of nearly equal length."""
    from pydoc_data.topics import topics

    # Topics overlap, and a paragraph that came twice could be both trained on and held out.
    paragraphs = dict.fromkeys(" ".join(block.split()) for topic in topics.values() for block in topic.split("\n\n"))
    prose = " ".join(paragraph for paragraph in paragraphs if not re.search(r"[-=*~]{4}|::=|>>>", paragraph))
    for passage in textwrap.wrap(prose, _PASSAGE_CHARS, break_on_hyphens=False)[:-1]:
        yield {"text": passage}


def instructions() -> Iterator[dict[str, str]]:
    for name, description in _descriptions():
        yield {"instruction": f"Describe {name}.", "output": description}


def preferences() -> Iterator[dict[str, str]]:
    """The description is chosen over a dismissive reply, a preference that even a tiny model can learn."""
    for number, (name, description) in enumerate(_descriptions()):
        dismissive = _DISMISSIVE_REPLIES[number % len(_DISMISSIVE_REPLIES)].format(name=name)
        yield {"instruction": f"Describe {name}.", "chosen": description, "rejected": dismissive}


def _descriptions() -> Iterator[tuple[str, str]]:
    """Public names with the first sentence of their docstrings. The modules are parsed, never imported."""
    library = Path(sysconfig.get_path("stdlib"))
    for module in _MODULES.split():
        if (path := library / f"{module}.py").is_file():  # some become packages in later versions
            yield from _documented(ast.parse(path.read_bytes()), module)


def _documented(scope: ast.Module | ast.ClassDef, prefix: str) -> Iterator[tuple[str, str]]:
    for node in scope.body:
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)) and not node.name.startswith("_"):
            opening = " ".join((ast.get_docstring(node) or "").partition("\n\n")[0].split())
            sentence = re.match(r"[A-Z].*?\.(?= |$)", opening)
            if sentence and len(sentence[0]) in _DESCRIPTION_CHARS:
                yield f"{prefix}.{node.name}", sentence[0]
            if isinstance(node, ast.ClassDef):
                yield from _documented(node, f"{prefix}.{node.name}")


BUILTIN = {"passages": passages, "instructions": instructions, "preferences": preferences}
