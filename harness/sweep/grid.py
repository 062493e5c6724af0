"""One job for each combination of values. Those that the sweep's folder holds already keep their numbers."""

import itertools
from collections import deque
from collections.abc import Iterable, Sequence
from functools import cache

from harness.config.compose import override_key, parse
from harness.config.record import ConfigChange, Settings, as_setting, choice_keys, flattened, list_changes
from harness.errors import UserError
from harness.io.run_folder import RunRecord
from harness.io.sweep_folder import key_and_value
from harness.redaction import redact
from harness.run import resume
from harness.run.launch import Launch
from harness.run.spec import JobResult, JobSpec
from harness.sweep.jobs import Job, JobList, entry_of


class Grid:
    def __init__(self, launch: Launch, jobs: JobList) -> None:
        self._jobs, records = jobs, jobs.records
        earlier = [key for number in records for key in jobs.entries[number].values]
        swept = list(dict.fromkeys([*earlier, *(key.name for key in launch.command.swept)]))
        numbers = _match(launch.jobs, records, set(swept))
        kept = {*numbers.values(), *(number for number, record in records.items() if record.folder.has_results)}
        jobs.entries = {number: entry for number, entry in jobs.entries.items() if number in kept}
        for number in kept - set(numbers.values()):  # their names gain the keys that are newly swept
            overrides = _spelled_out(swept, records[number].metadata["overrides"], records[number].settings)
            jobs.entries[number] = entry_of(number, overrides, jobs.entries[number].folder)
        free = (number for number in itertools.count() if number not in kept)

        self.left: list[tuple[Job, JobSpec]] = []
        self.finished = self.continued = 0
        for place, (point, spec) in enumerate(zip(launch.points, launch.jobs, strict=True)):
            number = numbers[place] if place in numbers else next(free)
            job = jobs.add(point, number, _spelled_out(swept, spec.overrides, spec.settings))
            record = records[job.number] if place in numbers and records[job.number].folder.has_results else None
            if record and _refused(record, spec):  # or its config reads its number, which is not its place
                refuse_changes(record, _refused(record, jobs.spec(point, job.number)))
            if record and record.status == "finished":
                self.finished += 1
            else:
                self.continued += record is not None
                self.left.append((job, spec))
        self.others = len(kept) - len(numbers)  # earlier jobs that this command does not name
        self._waiting = deque(job for job, _ in self.left)

    def next_job(self) -> Job | None:
        return self._waiting.popleft() if self._waiting else None

    def record(self, job: Job, result: JobResult) -> None:
        self._jobs.record_error(job.number, result.error)


def check_unchanged(record: RunRecord, spec: JobSpec) -> None:
    refuse_changes(record, _refused(record, spec))


def refuse_changes(record: RunRecord, changes: Sequence[ConfigChange]) -> None:
    if changes:
        raise UserError(
            f"The job in {record.path} was trained with other settings: {list_changes(changes)}. Put them back, sweep "
            "over the old and the new values, or choose another hydra.sweep.dir."
        )


def _refused(record: RunRecord, spec: JobSpec) -> list[ConfigChange]:
    return resume.refused_changes(record, spec.config, _changes(record, spec), strict=True)


def _changes(record: RunRecord, spec: JobSpec) -> list[ConfigChange]:
    settings = resume.with_old_defaults(record, spec.settings, spec.overrides)
    return resume.changed_settings(record, spec.config, settings)


def _match(specs: Sequence[JobSpec], records: dict[int, RunRecord], swept: set[str]) -> dict[int, int]:
    """The number of the earlier job at each place in the grid that has one. `swept` is of this command and earlier."""
    if not records:
        return {}
    varying = _varying(spec.settings for spec in specs)
    distinguishing = swept | varying | _varying(record.settings for record in records.values())
    unmatched = {number: _typed(record.metadata["overrides"], swept) for number, record in records.items()}

    def is_same(spec: JobSpec, now: dict[str, str], record: RunRecord, before: dict[str, str]) -> bool:
        if any(now[key] != before[key] for key in now.keys() & before.keys()):
            return False
        if now.keys() == before.keys():
            return True
        # One command left a key to its default, so the configs must tell.
        lacking = varying & (flattened(spec.settings).keys() - flattened(record.settings).keys())
        return not lacking and distinguishing.isdisjoint(change.key for change in _changes(record, spec))

    numbers = {}
    for place, spec in enumerate(specs):
        now = _typed(redact(spec.overrides), swept)
        for number in (each for each, before in unmatched.items() if is_same(spec, now, records[each], before)):
            numbers[place] = number
            del unmatched[number]
            break
    trained = [record for record in records.values() if record.folder.has_results]
    if trained and not numbers:  # the new jobs will be ranked against these
        refuse_changes(trained[0], [each for each in _refused(trained[0], specs[0]) if each.key not in distinguishing])
    return numbers


def _spelled_out(keys: Sequence[str], overrides: Sequence[str], settings: Settings) -> list[str]:
    """An override for each key, also for one that the job's command left to its default."""
    typed = {key: each for each in overrides if (key := override_key(each)) in keys}
    values = flattened(settings) if len(typed) < len(keys) else {}

    def default(key: str) -> str:
        value = next((values[each] for each in choice_keys(key) if each in values), "default")
        return f"{key}={as_setting(value)}"

    return [_normalised(typed[key]) if key in typed else default(key) for key in keys]


@cache
def _normalised(override: str) -> str:
    """So that 1e-3 reads as 0.001, which is how a sweep gives it."""
    (parsed,) = parse([override])
    return override if parsed.is_delete() else f"{parsed.get_key_element()}={parsed.get_value_element_as_str()}"


def _typed(overrides: Sequence[str], keys: set[str]) -> dict[str, str]:
    return {key: key_and_value(_normalised(each))[1] for each in overrides if (key := override_key(each)) in keys}


def _varying(configs: Iterable[Settings]) -> set[str]:
    first, *others = map(flattened, configs)
    return {key for other in others for key in first.keys() | other.keys() if first.get(key) != other.get(key)}
