"""Chooses a sweep's jobs with Optuna's ask and tell, on rank 0.

A trial depends only on the seed and on the trials that are `search.concurrency` or more before it. So the same
command gives the same trials, whichever group of ranks is faster, and however often the launch is killed.
"""

import logging
import warnings
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler, RandomSampler, TPESampler
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from harness.config.command import Point
from harness.config.sweeps import SearchConfig
from harness.errors import UserError
from harness.io.files import truncate_after
from harness.io.run_folder import RunFolder
from harness.io.sweep_folder import JobEntry
from harness.run.launch import Launch
from harness.run.pruning import Cutoffs
from harness.run.spec import JobResult
from harness.sweep.grid import check_unchanged
from harness.sweep.jobs import Job, JobList, entry_of
from harness.sweep.space import distribution, rounded

log = logging.getLogger(__name__)

FORMAT_VERSION = 1  # of the study's user attributes
STUDY = "lockstep"
_TRIALS_FOR_A_CUTOFF = 2
_DRAWS = 200  # to find a point that has not been tried


class Search:
    def __init__(self, launch: Launch, jobs: JobList, concurrency: int) -> None:
        config = launch.jobs[0].config
        self._jobs, self._config, self._keys = jobs, config.search, launch.command.swept
        self._quality, self._eval_every = config.loss.quality, config.eval.every
        self._space = {key.name: distribution(key) for key in self._keys}
        self._check_folders(launch.points)
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)
        self._storage = _storage(jobs.folder.study)
        self._direction = StudyDirection.MAXIMIZE if self._quality.higher_is_better else StudyDirection.MINIMIZE
        self._study = optuna.create_study(
            storage=self._storage, study_name=STUDY, direction=self._direction, load_if_exists=True
        )
        self._check_study()
        self._concurrency = config.search.concurrency or self._study.user_attrs.get("concurrency", concurrency)
        self._study.set_user_attr("concurrency", self._concurrency)  # so that a resume on other ranks draws alike
        self._unfinished = [each.number for each in self._trials() if not each.state.is_finished()]
        self.done = len(self._trials()) - len(self._unfinished)
        self._is_exhausted = self._has_warned = False

    def next_job(self) -> Job | None:
        while (trial := self._next_trial()) is not None:
            job = self._jobs.add(self._point(trial.params), trial.number)
            self._jobs.save()
            if (result := _recorded_result(RunFolder(job.folder), self._quality.metric)) is None:
                return job._replace(cutoffs=self._cutoffs(trial.number))
            self.record(job, result)  # the launch was killed before it could tell the study
        return None

    def record(self, job: Job, result: JobResult) -> None:
        self._jobs.record_error(job.number, result.error)
        if result.signal and result.status in ("stopped", "failed"):
            return  # the next launch continues it
        trial, metric = self._trial(job.number), self._quality.metric
        told = self._trials()[job.number].intermediate_values  # by a launch that was killed just then
        rows = [row for row in RunFolder(job.folder).read_metrics() if row["step"]]
        for row in rows:
            if row.get(metric) is not None and row["step"] not in told:
                trial.report(row[metric], row["step"])
        if result.status == "finished" and result.quality is not None:
            self._study.tell(trial, result.quality)
        else:
            is_cut_short = result.status in ("pruned", "stopped")  # as by `harness control`
            self._study.tell(trial, state=TrialState.PRUNED if is_cut_short else TrialState.FAIL)
        if result.status == "finished":
            self._check_measured(job, rows)

    def _next_trial(self) -> optuna.Trial | None:
        if self._unfinished:
            return self._with_params(self._unfinished.pop(0))
        trials = self._trials()
        known = self._known_to(len(trials))
        if len(trials) >= self._config.trials or self._is_exhausted or not all(t.state.is_finished() for t in known):
            return None
        if (params := propose(self._space, self._direction, known, trials[len(known) :], self._config)) is None:
            self._is_exhausted = True
            log.warning("The search ends after %d trials, since it finds no other point to try.", len(trials))
            return None
        self._study.enqueue_trial(params)  # one write, so a kill cannot leave a trial with half its values
        return self._with_params(len(trials))

    def _with_params(self, number: int) -> optuna.Trial:
        if self._trials()[number].state == TrialState.WAITING:
            return self._study.ask(self._space)
        trial = self._trial(number)
        for name, each in self._space.items():
            trial._suggest(name, each)  # the enqueued value
        return trial

    def _trial(self, number: int) -> optuna.Trial:
        study = self._storage.get_study_id_from_name(STUDY)
        return optuna.Trial(self._study, self._storage.get_trial_id_from_study_id_trial_number(study, number))

    def _trials(self) -> list[FrozenTrial]:
        return self._study.get_trials(deepcopy=False)

    def _known_to(self, number: int) -> list[FrozenTrial]:
        return self._trials()[: max(0, number - self._concurrency + 1)]

    def _point(self, params: dict[str, Any]) -> Point:
        return {key.name: key.at(params[key.name]) for key in self._keys}

    def _cutoffs(self, number: int) -> Cutoffs:
        metric, higher = self._quality
        return Cutoffs(
            metric, higher, cutoffs(self._known_to(number), self._config.prune, self._eval_every, higher=higher)
        )

    def _check_measured(self, job: Job, rows: Sequence[dict[str, Any]]) -> None:
        """Only a finished trial shows when a loss measures its metric."""
        metric = self._quality.metric
        if not any(metric in row for row in rows):
            if all(each.value is None for each in self._trials()):
                raise UserError(
                    f"Job {job.number} finished without {metric}, so there is nothing to search for. "
                    "Turn on the evaluation that measures it, and start another search."
                )
            return
        midway = [row for row in rows if "eval/loss" in row][:-1]
        if self._config.prune and midway and not self._has_warned and not any(metric in row for row in midway):
            self._has_warned = True
            log.warning("No trial is pruned, since %s is measured only at the end. Measure it in `evaluate`.", metric)

    def _check_folders(self, probes: Sequence[Point]) -> None:
        entries: dict[int, JobEntry] = {}
        for number, point in enumerate(probes if not self._jobs.entries else ()):
            entries[number] = entry_of(number, point.values(), self._jobs.new_folder(point, number, entries))

    def _check_study(self) -> None:
        """The earlier trials must be of the same problem."""
        problem = {
            "version": FORMAT_VERSION,
            "space": {name: optuna.distributions.distribution_to_json(each) for name, each in self._space.items()},
            "typed": [key.override.input_line for key in self._keys],
            "metric": self._quality.metric,
            "seed": self._config.seed,
        }
        earlier = self._study.user_attrs
        if any(earlier.get(name, problem[name]) != problem[name] for name in ("version", "space", "metric", "seed")):
            raise UserError(
                f"{self._jobs.folder.path} holds a search of {' '.join(earlier['typed'])} for {earlier['metric']}, "
                f"with search.seed={earlier['seed']}. Put those back, or choose another hydra.sweep.dir."
            )
        trials = self._trials()
        for number, record in self._jobs.records.items():
            if number >= len(trials):
                raise UserError(f"{self._jobs.folder.study} lacks job {number}. Restore it, or start another sweep.")
            if record.folder.has_results and not record.metadata["resumes"]:  # a user may have made one longer
                check_unchanged(record, self._jobs.spec(self._point(trials[number].params), number))
        for name, value in problem.items():
            if name not in earlier:
                self._study.set_user_attr(name, value)


def propose(
    space: dict[str, BaseDistribution],
    direction: StudyDirection,
    known: Sequence[FrozenTrial],
    pending: Sequence[FrozenTrial],
    config: SearchConfig,
) -> dict[str, Any] | None:
    """The next trial's values, or None if every point has been tried."""
    number, tried = len(known) + len(pending), [each.params for each in (*known, *pending)]
    seed = int(np.random.SeedSequence([config.seed, number]).generate_state(1)[0])
    sampler: BaseSampler = TPESampler(
        n_startup_trials=config.random_trials, multivariate=True, constant_liar=True, seed=seed
    )
    study = optuna.create_study(direction=direction, sampler=sampler)
    for each in (*known, *pending):
        # TPE ignores a failed trial, and would keep drawing rates that diverge. It ranks one pruned at once last.
        state = {TrialState.FAIL: TrialState.PRUNED}.get(each.state, each.state)
        is_hidden = each.number >= len(known) or each.state == TrialState.FAIL
        study.add_trial(
            optuna.trial.create_trial(
                state=state if each.number < len(known) else TrialState.RUNNING,
                value=None if is_hidden else each.value,
                intermediate_values={} if is_hidden else each.intermediate_values,
                params=each.params,
                distributions=space,
            )
        )
    for _ in range(_DRAWS):
        params = {name: rounded(value, space[name]) for name, value in study.ask(space).params.items()}
        if params not in tried:
            return params
        study.sampler = study.sampler if isinstance(study.sampler, RandomSampler) else RandomSampler(seed)
    return None


def cutoffs(known: Sequence[FrozenTrial], worst_share: float, every: int, *, higher: bool) -> dict[int, float]:
    """As in successive halving: at evaluations 1, 2, 4, 8 and so on, a quantile of the trials that got so far."""
    values = defaultdict[int, list[float]](list)
    for trial in known if worst_share and every else ():
        for step, value in trial.intermediate_values.items():
            if step % every == 0 and (step // every).bit_count() == 1:
                values[step].append(value)
    quantile = worst_share if higher else 1 - worst_share
    return {step: float(np.quantile(own, quantile)) for step, own in values.items() if len(own) >= _TRIALS_FOR_A_CUTOFF}


def _recorded_result(run: RunFolder, metric: str) -> JobResult | None:
    status = run.read_metadata()["status"] if run.is_run else None
    return JobResult(status, run.last_metrics().get(metric)) if status in ("finished", "pruned") else None


class _NoLock:
    """The sweep's folder is locked already. Optuna's own lock file would outlive a kill."""

    def acquire(self) -> bool:
        return True

    def release(self) -> None:
        pass


def _storage(path: Path) -> JournalStorage:
    truncate_after(path)
    return JournalStorage(JournalFileBackend(str(path), lock_obj=_NoLock()))  # type: ignore[arg-type]
