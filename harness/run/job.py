"""One run on one rank, from claiming the folder to the export."""

import logging
import shlex
import sys
from collections.abc import Mapping
from contextlib import ExitStack

from torch import Tensor

from harness.diag import autoload
from harness.diag.drills.faults import Drill
from harness.run import provenance
from harness.run.assemble import build_trainer, prepare_data
from harness.run.diagnostics import Watched, diagnostics
from harness.run.failure import JobEndedError, reporting_failure, restoring_signals
from harness.run.folder import RunFolder
from harness.run.logs import logging_to
from harness.run.narrator import Narrator
from harness.run.order import Order
from harness.run.redact import redact
from harness.run.rendezvous import join_world
from harness.world import World

log = logging.getLogger(__name__)


def run_job(order: Order) -> str:
    """Returns `finished`, `failed` or `stopped`. The cause of a bad end has been shown by then."""
    with restoring_signals(), join_world(order.config.train, order.sweep_number or 0) as world:
        try:
            with ExitStack() as cleanup, reporting_failure(world):
                _run(order, world, cleanup)
        except JobEndedError as ended:
            if world.size > 1 and world.device.type != "cpu":
                sys.exit(1)  # nothing frees a peer from a device collective but torchrun, once a rank has left
            return ended.status
    return "finished"


def _run(order: Order, world: World, cleanup: ExitStack) -> None:
    config = order.config
    folder = RunFolder(world.gather(order.path)[0])
    machines = world.gather(provenance.hardware(world.device))
    narrator = cleanup.enter_context(Narrator(order, folder, world)) if world.is_main else None
    world.meet("claiming the run folder")
    cleanup.enter_context(logging_to(folder.log(world.rank)))
    log.info("Rank %d of %d: %s", world.rank, world.size, machines[world.rank])
    commit = world.gather(narrator.begin(machines) if narrator else None)[0]

    workshop = prepare_data(config, world)
    if narrator:
        narrator.introduce(workshop)
    trainer = build_trainer(config, workshop)

    own_autoload = autoload.record(order.autoload, world.rank)
    log.info("%s", autoload.as_line(own_autoload))
    all_autoload = world.gather(own_autoload)
    stamp = f"{redact(shlex.join([sys.argv[0], *order.overrides]))} commit={commit or 'unknown'}"
    watched = Watched(trainer, folder, machines, stamp, autoload.as_line(own_autoload), config.train.compile)
    observers = [*diagnostics(config.diag, watched)]
    observers.append(Drill(config.diag.fault, trainer, folder.path))
    if narrator:
        observers += narrator.reports(workshop, all_autoload)
    for observer in observers:
        cleanup.enter_context(observer)
    world.meet("starting its reports")

    def export(weights: Mapping[str, Tensor]) -> None:
        folder.update(steps=trainer.steps, empty_steps=trainer.counters.empty_steps)
        with folder.exporting() as partial:
            trainer.parallel.loss.export(weights, partial)

    trainer.fit(observers, export)
    world.meet("reporting the last step")
    log.info("Finished %d steps.", trainer.steps)
