"""Choosing a draft vocabulary."""

import numpy as np
from numpy.typing import NDArray

from harness.data.examples import Dataset, TextExample

_MOST_EXAMPLES = 200_000  # evenly spaced; more would hardly change the choice


def most_frequent_targets(dataset: Dataset[TextExample], vocab_size: int, count: int) -> NDArray[np.int64]:
    """In increasing order. Ties, tokens never seen among them, go to the lower id: BPE's earlier merge."""
    seen = np.zeros(vocab_size, np.int64)
    for position in range(0, len(dataset), -(-len(dataset) // _MOST_EXAMPLES)):
        (document,) = dataset[position].documents
        np.add.at(seen, document.ids[document.targets], 1)
    return np.sort(np.argsort(-seen, kind="stable")[:count])
