import pytest

from harness.cli import regenerate as command
from tests.support.launch import read_lines


@pytest.fixture
def output(tmp_path):
    return tmp_path / "answers.jsonl"


@pytest.fixture
def regenerate(output):
    """Runs the command in this process, and returns the records in the order of their prompts."""

    def run(*arguments):
        command.main(["model=tiny", "--output", str(output), "--max-new-tokens", "6", *map(str, arguments)])
        return sorted(read_lines(output), key=lambda record: record["regenerated"]["index"])

    return run
