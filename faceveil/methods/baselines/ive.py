"""IVE (Terhörst et al. 2019) and Multi-IVE (Melzi et al. 2023): variable elimination by random-forest importance."""

import warnings
from collections.abc import Iterator
from itertools import product

import numpy as np
from sklearn.decomposition import PCA, FastICA
from sklearn.ensemble import RandomForestClassifier
from sklearn.preprocessing import StandardScaler

from faceveil.core.arrays import l2_normalize
from faceveil.core.parallel import count_cores, map_threads
from faceveil.core.sampling import sample_templates
from faceveil.core.templates import Templates
from faceveil.methods.baselines import IveOptions, MultiIveOptions
from faceveil.methods.head import Head
from faceveil.methods.protocol import Candidate
from faceveil.methods.record import Strength

# With more samples per subject, the forest would learn subjects instead of classes.
MAX_SAMPLES_PER_SUBJECT = 3
MAX_SAMPLE_COUNT = 50_000


def sample_forest_training_set(train: Templates, options: IveOptions) -> Templates:
    """Return the subsample of `train` on which the random forests are fitted."""
    train = train.select_first_samples(MAX_SAMPLES_PER_SUBJECT)
    return sample_templates(train, MAX_SAMPLE_COUNT, train.attributes[options.attribute].codes)


def eliminate_variables(
    features: np.ndarray, labels: np.ndarray, options: IveOptions, locked_count: int = 0, thread_count: int = 1
) -> Iterator[np.ndarray]:
    """Yield the indices of the columns of `features` (N×D) that remain after each round of elimination.

    The first `locked_count` columns are never eliminated, and at least two columns remain.
    """
    # A tree reads one column at a time.
    features, kept_indices = np.asfortranarray(features, np.float32), np.arange(features.shape[1])
    tree_options = {"max_depth": options.depth, "max_samples": max(1, int(options.rows * len(labels)))}
    forest = RandomForestClassifier(options.trees, random_state=options.seed, n_jobs=thread_count, **tree_options)
    for _ in range(min(options.most, len(kept_indices) - max(locked_count, 2)) // options.step):
        importance = forest.fit(features[:, kept_indices], labels).feature_importances_
        kept_indices = np.delete(
            kept_indices, locked_count + np.argsort(-importance[locked_count:], kind="stable")[: options.step]
        )
        yield kept_indices


def fit_ive_candidates(train: Templates, options: IveOptions) -> Iterator[Candidate]:
    """Yield a head after each round of eliminating coordinates of the templates."""
    train = sample_forest_training_set(train, options)
    for kept_indices in eliminate_variables(
        l2_normalize(train.embeddings), train.attributes[options.attribute].codes, options, thread_count=count_cores()
    ):
        head = Head.from_graph("y = Gather<axis=1>(x, left)", {"left": kept_indices}, train.width, len(kept_indices))
        yield Candidate({"dropped": train.width - len(kept_indices)}, head)


def fit_multi_ive_candidates(train: Templates, options: MultiIveOptions) -> Iterator[Candidate]:
    """Yield heads that eliminate principal or independent components, for each transform and locked count."""
    train = sample_forest_training_set(train, options)
    labels = train.attributes[options.attribute].codes
    scaler = StandardScaler()
    standardized = scaler.fit_transform(l2_normalize(train.embeddings).astype(float))
    bases: dict[str, tuple[np.ndarray, np.ndarray]] = {
        name: _fit_components(name, standardized, options.seed) for name in options.transforms
    }
    variants = list(product(options.transforms, options.locked))

    def run_elimination(variant: tuple[str, int]) -> list[np.ndarray]:
        return list(eliminate_variables(standardized @ bases[variant[0]][0], labels, options, locked_count=variant[1]))

    for (name, locked_count), history in zip(
        variants, map_threads(run_elimination, variants, "Eliminating"), strict=True
    ):
        forward, inverse = bases[name]
        for round_number, kept_indices in enumerate(history, 1):
            if round_number % options.checkpoint_every == 0 or round_number == len(history):
                # As in the original, the scaling is not undone.
                matrix = forward[:, kept_indices] @ inverse[kept_indices] / scaler.scale_[:, None]
                strength: Strength = {
                    "transform": name,
                    "locked": locked_count,
                    "dropped": len(inverse) - len(kept_indices),
                }
                yield Candidate(strength, Head.affine(matrix, -scaler.mean_ @ matrix))


def _fit_components(name: str, standardized: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the matrices that map to the components and back. Axes without variance are omitted."""
    pca = PCA().fit(standardized)
    axes = pca.components_[pca.explained_variance_ > 1e-6 * pca.explained_variance_[0]]
    if name == "pca":
        return axes.T, axes
    # Embeddings are close to Gaussian, so ICA seldom converges, and in float32 its steps can overflow.
    with warnings.catch_warnings(action="ignore"):
        ica = FastICA(random_state=seed).fit(standardized @ axes.T)
    return axes.T @ ica.components_.T, ica.mixing_.T @ axes
