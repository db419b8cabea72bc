"""Unsupervised analysis of whether templates cluster by an attribute."""

from dataclasses import replace

import numpy as np
from scipy.cluster.hierarchy import linkage
from scipy.spatial.distance import squareform
from sklearn.manifold import TSNE

from faceveil.core.arrays import l2_normalize
from faceveil.core.attributes import GENDER
from faceveil.core.sampling import sample_templates
from faceveil.core.templates import Templates
from faceveil.evaluation.results import Clusters

MAX_CLUSTERED_SUBJECT_COUNT = 4000
MAX_TSNE_SUBJECT_COUNT = 500
# The two-dimensional points of each class.
TsneMap = dict[str, list[tuple[float, float]]]


def evaluate_clustering(templates: Templates) -> Clusters:
    """Return how well two clusters agree with the two largest gender classes (Albiero et al. 2020).

    It uses Ward's hierarchical clustering by Euclidean distance, with one sample per subject.
    """
    counts = templates.attributes[GENDER].count_subjects_by_class(templates.person)
    largest_classes = sorted(sorted(counts, key=counts.__getitem__)[-2:])
    templates = replace(templates, attributes={GENDER: templates.attributes[GENDER].with_classes(largest_classes)})
    subjects = _sample_subjects(templates, GENDER, MAX_CLUSTERED_SUBJECT_COUNT)
    tree = linkage(squareform(_compute_distance_matrix(subjects), checks=False), "ward")[:, :2].astype(int)
    # Propagate membership of the root's first child down the dendrogram.
    is_in_first_cluster = np.zeros(2 * len(subjects) - 1, bool)
    is_in_first_cluster[tree[-1, 0]] = True
    for merge in range(len(tree) - 2, -1, -1):
        is_in_first_cluster[tree[merge]] = is_in_first_cluster[len(subjects) + merge]
    gender = subjects.attributes[GENDER]
    shares = np.array([is_in_first_cluster[: len(subjects)][gender.codes == code].mean() for code in range(2)])
    shares = shares if shares[0] >= shares[1] else 1 - shares
    in_first = dict(zip(gender.classes, shares.tolist(), strict=True))
    return Clusters(in_first_cluster=in_first, agreement=(shares[0] + 1 - shares[1]) / 2)


def compute_tsne_map(templates: Templates, attribute: str) -> TsneMap:
    """Return the two-dimensional t-SNE coordinates of a sample of subjects, by their class of `attribute`."""
    subjects = _sample_subjects(templates, attribute, MAX_TSNE_SUBJECT_COUNT)
    tsne = TSNE(
        perplexity=min(30, len(subjects) / 4),
        metric="precomputed",
        init="random",
        max_iter=400,
        angle=0.8,
        random_state=0,
    )
    points, values = (
        tsne.fit_transform(_compute_distance_matrix(subjects)).astype(float).round(2),
        subjects.attributes[attribute],
    )
    return {name: points[values.codes == code].tolist() for code, name in enumerate(values.classes)}


def _sample_subjects(templates: Templates, attribute: str, max_count: int) -> Templates:
    subjects = templates.select(templates.attributes[attribute].known).select_first_samples(1)
    return sample_templates(subjects, max_count, subjects.attributes[attribute].codes)


def _compute_distance_matrix(templates: Templates) -> np.ndarray:
    directions = l2_normalize(templates.embeddings)
    return np.sqrt(np.maximum(2 - 2 * directions @ directions.T, 0))
