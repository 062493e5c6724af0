"""Parses Lockstep's phase logs, and those of the `simpler` runtime, into groups of phases. Imports no torch."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from harness.errors import UserError
from harness.io.files import read_lines
from harness.io.run_folder import DiagDir, RankDir, RunFolder

FORMAT_VERSION = 1

_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_PHASE = re.compile(
    r"(bind|step)\s+phase=(\S+)\s+start_ns=-?\d+\s+dur_ns=(\d+)(?![.,]\d|\d)"
    r"((?:[ \t]+\w+=(?:(?!(?:bind|step) phase=)[^\s\[])*)*)",  # attributes, up to the start of an interleaved line
    re.ASCII,
)
_ATTRIBUTE = re.compile(r"\b(rank|step|traced)=(\d{1,18})\b", re.ASCII)
_STAMP = re.compile(r"\s*(?:\[\w+\]: ?)?\[stamp\] (.*?)(?: version=(\d+))?\s*$")  # torchrun may put [default0]: first
_AUTOLOAD = re.compile(
    r'torch_backend_autoload setting=\S+(?: raw=(?:null|"(?:[^"\\]|\\.)*") raw_truncated=\w+)?'
    r" effective=(\w+) torch_imported=(\w+) torch_npu_loaded=(true|false)"
)


@dataclass(slots=True)
class Group:
    """The phases of one step of one rank, or of one `bind` in a log of simpler's."""

    phases: dict[str, int] = field(default_factory=dict)  # nanoseconds
    rank: int | None = None  # None if the lines have no rank= and step=
    step: int | None = None
    cold: bool = False  # the rank's first step of a launch
    traced: bool = False


@dataclass
class Log:
    path: Path
    stamps: list[str] = field(default_factory=list)
    autoload: dict[str, tuple[str, ...]] = field(default_factory=dict)  # each distinct line, and the state in it
    keyed: dict[tuple[int, int], Group] = field(default_factory=dict)  # by rank and step
    unkeyed: list[Group] = field(default_factory=list)
    has_binds: bool = False
    unreadable: list[str] = field(default_factory=list)  # file:line


def read_log(path: Path) -> Log:
    """`path` is a log, a run's folder, or one rank's folder in it."""
    log = Log(path := path.expanduser())
    for file in _files(path):
        _LogParser(log).read(file, read_lines(file))
    if not log.keyed and not log.unkeyed:
        raise UserError(
            f"{path} has no line like `step phase=NAME start_ns=N dur_ns=N` or `bind phase=NAME ...`. "
            "Name a run's folder, its diag/rank0/phases.log, or a log with simpler's timing switched on."
        )
    return log


def parse_lines(path: Path, lines: Iterable[str]) -> Log:
    _LogParser(log := Log(path)).read(path, lines)
    return log


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    ranks = [RankDir(path), *DiagDir(path).ranks().values(), *RunFolder(path).diag.ranks().values()]
    files = [rank.phases for rank in ranks if rank.phases.is_file()]
    if not files:
        raise UserError(f"{path} has no diag/rank<N>/phases.log. Name a run that had diag.phases.enabled=true.")
    return files


class _LogParser:
    def __init__(self, log: Log) -> None:
        self._log = log
        self._launch: set[tuple[int, int]] = set()  # the groups since the last stamp
        self._latest: dict[int, int] = {}  # each rank's step, since the last stamp

    def read(self, file: Path, lines: Iterable[str]) -> None:
        for number, coloured in enumerate(lines, start=1):
            line = _COLOUR.sub("", coloured) if "\x1b" in coloured else coloured
            if "[stamp] " in line and (stamp := _STAMP.match(line)):
                self._stamp(file, *stamp.groups())
            elif "torch_backend_autoload" in line and (record := _AUTOLOAD.search(line)):
                self._log.autoload.setdefault(record[0], record.groups())
            elif "phase=" in line:
                parsed = [self._phase(*match, complete=line.endswith("\n")) for match in _PHASE.findall(line)]
                if sum(parsed) < len(re.findall(r"(?:bind|step)\s+phase=", line)):
                    self._log.unreadable.append(f"{file}:{number}")

    def _stamp(self, file: Path, text: str, version: str | None) -> None:
        if version not in (None, str(FORMAT_VERSION)) and file == RankDir(file.parent).phases:
            raise UserError(f"{file} has format version {version}. Use the Lockstep that wrote it.")
        if text not in self._log.stamps:
            self._log.stamps.append(text)
        self._launch.clear()
        self._latest.clear()

    def _phase(self, kind: str, name: str, duration: str, rest: str, *, complete: bool) -> bool:
        log, keys = self._log, {key: int(value) for key, value in _ATTRIBUTE.findall(rest)}
        if "rank" not in keys or "step" not in keys:
            if log.keyed:
                return False  # its rank= and step= were cut off
            if not log.unkeyed or name in log.unkeyed[-1].phases:
                log.unkeyed.append(Group())
            log.unkeyed[-1].phases[name] = int(duration)
            log.has_binds |= kind == "bind"
            return True

        rank, step = key = keys["rank"], keys["step"]
        if not complete and step < self._latest.get(rank, step):
            return False  # the line was truncated inside the step number
        if key not in self._launch:  # it replaces the same step of an earlier launch
            self._launch.add(key)
            log.keyed[key] = Group({}, rank, step, cold=rank not in self._latest, traced=bool(keys.get("traced")))
        self._latest[rank] = step
        phases = log.keyed[key].phases
        phases[name] = phases.get(name, 0) + int(duration)
        return True
