"""Small builders for text examples and losses."""

import numpy as np

from harness.data.examples import FILLER_INDEX, Document, TextExample
from harness.distributed.world import World
from harness.engine.loss import Step
from harness.engine.metrics import MetricAccumulator, StepCounts, step_loss
from harness.run.spec import load_config


def document(ids, targets=None):
    ids = np.asarray(ids, np.int64)
    return Document(ids, np.ones(len(ids), bool) if targets is None else np.asarray(targets, bool))


def random_examples(lengths, *, vocabulary=200, target_share=0.8, documents=1, seed=0):
    rng = np.random.default_rng(seed)

    def draw(length):
        return document(rng.integers(vocabulary, size=length), rng.random(length) < target_share)

    return [TextExample(index, tuple(draw(n) for _ in range(documents))) for index, n in enumerate(lengths)]


class ListDataset:
    def __init__(self, examples):
        self.examples = examples
        self.indices = np.array([example.index for example in examples], np.int64)
        self.lengths = np.array([sum(len(part.ids) for part in example.documents) for example in examples], np.int64)

    def __len__(self):
        return len(self.examples)

    def __getitem__(self, position):
        return self.examples[position]

    def filler(self):
        return TextExample(FILLER_INDEX, (document([0, 0], [0, 0]),) * len(self.examples[0].documents))


def a_step(number=1, total=10, epoch=0, seed=0, training=True):
    return Step(number, total, epoch, seed, training, World())


def loss_settings(name, **values):
    words = [f"loss.{key}={'null' if value is None else value}".replace(" ", "") for key, value in values.items()]
    return load_config([f"loss={name}", "model=tiny", *words]).loss


def run_batch(loss, batch, prepared):
    """One micro-batch as a whole step, through the engine's own sums. Returns (loss, metrics)."""
    world, tally = World(), MetricAccumulator()
    counts = StepCounts.reduce([batch], [prepared], world)
    tally.expect(counts)
    output = loss(prepared.inputs)
    tally.add(output, real=True)
    return step_loss(output.terms, counts, real=True), tally.means(world).metrics
