"""The calls that are timed. Their shapes are fixed, and their tokens are new each time."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bench.models import PAD_ID

Batch = dict[str, NDArray[np.int64]]


@dataclass(frozen=True)
class Workload:
    title: str
    lengths: tuple[int, ...]
    shared: int = 0  # The texts begin with this many tokens in common.

    @property
    def tokens(self) -> int:
        return sum(self.lengths)

    @property
    def padded_tokens(self) -> int:
        return len(self.lengths) * max(self.lengths)

    @property
    def distinct_tokens(self) -> int:
        return self.tokens - (len(self.lengths) - 1) * self.shared

    def draw(self, random: np.random.Generator, vocab_size: int) -> Batch:
        """A batch of random tokens, padded on the right."""
        mask = np.arange(max(self.lengths)) < np.array(self.lengths)[:, None]
        ids = random.integers(PAD_ID + 1, vocab_size, mask.shape)
        ids[:, : self.shared] = ids[0, : self.shared]
        return {"input_ids": np.where(mask, ids, PAD_ID), "attention_mask": mask.astype(np.int64)}


def unpadded_texts(batch: Batch) -> list[Batch]:
    """Each text of a batch, as a batch of its own."""
    return [
        {name: values[row : row + 1, :length] for name, values in batch.items()}
        for row, length in enumerate(batch["attention_mask"].sum(axis=1))
    ]


WORKLOADS = {
    "32": Workload("One text of 32 tokens", (32,)),
    "128": Workload("One text of 128 tokens", (128,)),
    "512": Workload("One text of 512 tokens", (512,)),
    "ragged": Workload("8 texts of 9 to 128 tokens", tuple(range(9, 129, 17))),
    "shared": Workload("8 texts that share 96 of 128 tokens", (128,) * 8, shared=96),
}
