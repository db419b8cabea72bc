"""Subject-disjoint splits. A hash of the identity decides the partition, so adding subjects reassigns none."""

import hashlib
from collections.abc import Iterable
from functools import cache

import numpy as np
from pydantic import Field

from faceveil.core.records import Settings

TRAIN, VALIDATION, TEST, EXCLUDED = "train", "validation", "test", "left out"


class Split(Settings):
    """The fractions of subjects in the test and validation partitions, and the seed of the assignment."""

    test: float = Field(default=0.5, ge=0, le=1)
    validation: float = Field(default=0.25, gt=0, lt=1)  # A fraction of the non-test subjects.
    seed: int = Field(default=0, ge=0)

    def assign(self, identities: Iterable[str]) -> np.ndarray:
        """Return the partition of each of `identities`: TRAIN, VALIDATION or TEST."""
        get_partition = cache(self._get_partition)
        return np.array([get_partition(name) for name in identities])

    def _get_partition(self, name: str) -> str:
        digest = hashlib.sha256((f"{self.seed}:{name}" if self.seed else name).encode()).digest()
        # Bits are read from the lowest, so that the default is LFW's reference split: an odd byte is test.
        if int(f"{digest[0]:08b}"[::-1], 2) / 256 >= 1 - self.test:
            return TEST
        return VALIDATION if digest[1] / 256 < self.validation else TRAIN
