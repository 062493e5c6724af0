"""Every command, override, key and link that the docs show is real."""

import functools
import itertools
import re
import shlex

import pytest

from harness.config.check import check
from harness.config.command import Command
from harness.config.compose import CONF, Composer, resolve
from harness.errors import UserError
from harness.run.config import Config
from tests.support.launch import ROOT

PAGES = {page: page.read_text() for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
TAKE_OVERRIDES = "train|verify|estimate|data|regenerate"
COMMAND = rf"^\s*(?:scripts/run|(?:torchrun|python) .*harness/train\.py|harness (?:{TAKE_OVERRIDES})) (.+)"
SECTIONS = "train|eval|optim|loss|data|loader|collator|model|diag|wandb|checkpoint|search|sweep|log"
GROUPS = [path.name for path in CONF.iterdir() if path.is_dir()]
FILES = (".py", ".json", ".jsonl", ".safetensors", ".yaml", ".csv")
NEEDS = {  # overrides without which those that start so make no sense
    "search.": ["search=optuna"],
    "experiment=": ["data.path=x", "model.name=x/y"],
    ("data.fields.", "data.encoding", "data.window", "data.format"): ["data.path=x"],
}


def found(pattern):
    return sorted({each for text in PAGES.values() for each in re.findall(pattern, text.replace("\\\n", " "), re.M)})


@functools.cache
def configs():
    return [
        Composer().compose([choice])
        for choice in [*(f"loss={name}" for name in Composer().choices("loss")), "loader=tokens", "search=optuna"]
    ]


def has_key(node, key):
    name, _, rest = key.partition(".")
    return isinstance(node, dict) and name in node and (not rest or has_key(node[name], rest))


@pytest.mark.parametrize("line", [line for line in found(COMMAND) if "METHOD" not in line and "resume=o" not in line])
def test_commands_compose(line):
    words = shlex.split(line, comments=True)
    folder = str(ROOT / words[words.index("--config-dir") + 1]) if "--config-dir" in words else None
    overrides = [word for word in words if "=" in word and not word.startswith("-")]
    overrides += ["data.path=x"] * ("--ranks" in words)  # an estimate reads none
    command = Command(Composer(config_dir=folder), overrides, multirun="-m" in words)
    for point in command.probes():
        check(Config, resolve(command.config(point)))


def refusal(overrides):
    """None if some loss accepts these overrides, values included."""
    errors = []
    for loss in ["dspark", "ibot", "dpo", "domino", "dpace", "dflash2", "eagle3"]:
        needs = [each for start, each in NEEDS.items() if overrides[0].startswith(start)]
        try:
            check(Config, Composer().compose([f"loss={loss}", *itertools.chain(*needs), *overrides]))
        except UserError as error:
            errors.append(str(error))
        else:
            return None
    return errors[0]


@pytest.mark.parametrize("text", found(rf"`(\+?(?:(?:{SECTIONS})\.[a-z_.0-9]+|{'|'.join(GROUPS)})=[^`A-Z]+)`"))
def test_overrides_in_the_text_are_valid(text):
    assert refusal(text.split()) is None


def test_a_wrong_value_in_the_text_would_be_found():
    assert "one of cosine" in refusal(["optim.schedule=cosin"])


def test_keys_in_the_text_exist():
    keys = [key for key in found(rf"`((?:{SECTIONS})\.[a-z_.0-9]*[a-z0-9])[`=]") if not key.endswith(FILES)]
    assert len(keys) > 50
    assert [key for key in keys if not any(has_key(config, key) for config in configs())] == []


def test_links_lead_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    broken = []
    for page, text in PAGES.items():
        prose = re.sub(r"```.*?```|`[^`\n]*`", "", text, flags=re.S)
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)(?:#([^)]*))?\)", prose):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


@pytest.mark.parametrize(
    ("name", "page"), [("focal.py", "own-code"), ("distil.py", "own-code"), ("trigram.py", "own-draft")]
)
def test_an_example_in_the_docs_is_the_one_that_is_tested(name, page):
    code = (ROOT / "examples" / "own" / name).read_text().split('"""\n\n', 1)[1]
    assert code in PAGES[ROOT / "docs" / f"{page}.md"]
