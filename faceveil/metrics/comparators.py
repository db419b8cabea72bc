"""The cosine comparator, which is also the base class of the methods' comparators."""

import numpy as np

from faceveil.core.arrays import l2_normalize


class CosineComparator:
    """Scores templates by cosine similarity. Every method uses it unless it defines its own comparator."""

    name = "cosine"
    # True if scoring all pairs is too slow, so that the pairs are sampled.
    slow = False
    # True if an attacker with the head can invert part of it, so that an audit without the head underestimates leakage.
    is_partly_invertible = False

    def paired(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Return the N scores of each row of `first` against the same row of `second`, both of shape (N, D)."""
        return np.einsum("ij,ij->i", l2_normalize(first), l2_normalize(second))

    def matrix(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Return the (M, N) scores of all rows of `first`, shape (M, D), against all of `second`, shape (N, D)."""
        # Scaling the scores is cheaper than scaling a gallery, which would be copied for each block of probes.
        scores = l2_normalize(first) @ second.T
        scores /= np.sqrt(np.maximum(np.einsum("ij,ij->i", second, second), 1e-36))
        return scores

    def find_best_matches(self, probes: np.ndarray, gallery: np.ndarray, count: int) -> np.ndarray:
        """Return, for each probe, the indices of the `count` highest-scoring rows of `gallery`, best first."""
        return find_top_indices(self.matrix(probes, gallery), count)

    def extract_exposed_features(self, templates: np.ndarray) -> dict[str, np.ndarray]:
        """Return the features, by name, that an attacker who knows the method can derive from `templates`."""
        return {}


def find_top_indices(scores: np.ndarray, count: int) -> np.ndarray:
    """Return the column indices of the `count` highest scores in each row of `scores`, in descending order."""
    top_indices = np.argpartition(scores, -count, axis=1)[:, -count:]
    return np.take_along_axis(top_indices, np.argsort(-np.take_along_axis(scores, top_indices, 1), axis=1), 1)
