"""Finds the newest checkpoint that is whole, and puts a trainer back into its state. Every rank calls both."""

import logging
from contextlib import closing

from harness.engine.checkpoints.shelf import Checkpoint, Shelf
from harness.engine.control import Counters
from harness.engine.tally import Tally
from harness.engine.trainer import Trainer
from harness.errors import UserError
from harness.trace import scope
from harness.world import World

log = logging.getLogger(__name__)


def newest_whole(shelf: Shelf, world: World) -> Checkpoint | None:
    """None if nothing was ever saved. Newer, damaged ones are named and set aside."""
    if world.is_main:
        shelf.discard_partials()
    damaged: dict[Checkpoint, str] = {}
    for checkpoint in world.gather(shelf.checkpoints() if world.is_main else [])[0]:
        with scope("checkpoint"):
            own = checkpoint.damage(world.rank, world.size)
            world.meet("checking a checkpoint")
        if damage := next(filter(None, world.gather(own)), None):
            damaged[checkpoint] = f"{checkpoint.path} is damaged: {damage}."
            continue
        for newer, words in damaged.items() if world.is_main else ():
            log.warning("%s The checkpoint of step %d is used instead.", words, checkpoint.step)
            shelf.set_aside(newer)
        return checkpoint
    if damaged:
        raise UserError(
            f"{' '.join(damaged.values())} No whole checkpoint is left. Check that every node sees this folder, "
            f"restore one from a backup, or move {shelf.path} away to train again from the start."
        )
    return None


def restore(trainer: Trainer, checkpoint: Checkpoint) -> None:
    from harness.engine.checkpoints.state import Reader  # a second to import

    parallel = trainer.parallel
    if parallel.world.size > 2 and not parallel.is_sharded:
        _rehearse(trainer)
    with scope("checkpoint"):
        Reader(checkpoint.path).restore(parallel.loss, trainer.optimizer.adamw)
        trainer.counters = Counters(**checkpoint.manifest()["counters"])
        parallel.world.meet("loading the checkpoint")


def _rehearse(trainer: Trainer) -> None:
    """DDP regroups its buckets after its first backward pass, which changes the order of sums over three ranks.

    Running step 1 again, without its update, gives the resumed run the buckets of the uninterrupted one.
    """
    feed = trainer.training
    with closing(feed.loader.shares(feed.plan.steps(1))) as shares:
        share = next(shares)
    trainer.accumulate(trainer.step_at(1, share), share, Tally())
    trainer.optimizer.zero_grad()
