"""The resolvers `${launch:date}`, `${launch:name}` and `${now:...}`: one moment for all ranks, jobs and restarts."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime

from omegaconf import OmegaConf

Stamp = Mapping[str, str]  # date: 2026-01-31, name: 235959-HEX

_STARTED = datetime.now()


def own_stamp() -> Stamp:
    """This process's, which needs no other rank."""
    return {"date": f"{_STARTED:%F}", "name": f"{_STARTED:%H%M%S}-0"}


_sources: list[Callable[[], Stamp]] = [own_stamp]


@contextmanager
def stamped_by(source: Callable[[], Stamp]) -> Iterator[None]:
    _sources.append(source)
    try:
        yield
    finally:
        _sources.pop()


def register_resolvers() -> None:
    """Again after each start of Hydra, which registers a `now` of its own."""
    OmegaConf.register_new_resolver("launch", lambda part: _sources[-1]()[part], replace=True)
    OmegaConf.register_new_resolver("now", _now, replace=True)


def _now(pattern: str) -> str:
    """The name's suffix stands in for the microseconds."""
    stamp = _sources[-1]()
    time, _, suffix = stamp["name"].partition("-")
    moment = datetime.strptime(f"{stamp['date']} {time}", "%Y-%m-%d %H%M%S")
    return moment.replace(microsecond=int(suffix, 16)).strftime(pattern)
