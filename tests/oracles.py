"""Slow, direct implementations of the metrics, which share no code with faceveil."""

import numpy as np
from pyeer.eer_stats import calculate_roc, get_eer_values
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score, roc_curve
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold, cross_val_score
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import normalize
from sklearn.svm import SVC


def select_first_samples(identity, count):
    """Return the mask of each subject's first `count` rows."""
    seen = {}
    return np.array([seen.setdefault(name, []).append(0) or len(seen[name]) <= count for name in identity])


def compute_all_pair_scores(embeddings, identity):
    """Return the cosine similarities of all mated pairs and of all non-mated pairs."""
    directions = normalize(embeddings)
    above = np.triu(np.ones((len(identity),) * 2, bool), 1)
    codes = np.unique(identity, return_inverse=True)[1]
    cosines, same = directions @ directions.T, codes[:, None] == codes
    return cosines[above & same], cosines[above & ~same]


def compute_eer(embeddings, identity):
    """Return the EER among each subject's first 10 samples, from scikit-learn's ROC curve."""
    rows = select_first_samples(identity, 10)
    mated, non_mated = compute_all_pair_scores(embeddings[rows], identity[rows])
    is_mated = np.r_[np.ones(len(mated)), np.zeros(len(non_mated))]
    fmrs, tmrs, _ = roc_curve(is_mated, np.r_[mated, non_mated], drop_intermediate=False)
    index = np.abs(fmrs - (1 - tmrs)).argmin()
    return (fmrs[index] + 1 - tmrs[index]) / 2


def compute_pyeer_eer(mated, non_mated):
    # pyeer's front module needs pkg_resources, which setuptools no longer has.
    _, false_matches, false_non_matches = calculate_roc(mated, non_mated)
    return get_eer_values(false_matches, false_non_matches)[-1]


def run_rezgui_classifiers(embeddings, is_female, identity):
    """Return the cross-validated balanced accuracy of each of Rezgui et al.'s classifiers."""
    features = normalize(embeddings).astype(float)
    models = {"logistic": LogisticRegression(), "linear_svm": SVC(kernel="linear"), "rbf_svm": SVC()}
    options = {"groups": identity, "cv": StratifiedGroupKFold(3), "scoring": "balanced_accuracy"}
    return {name: cross_val_score(model, features, is_female, **options).mean() for name, model in models.items()}


KERNELS = {
    "linear": (lambda cosine: cosine, 1),
    "quadratic": (lambda cosine: cosine**2, 0.1),
    "wide": (lambda cosine: np.exp(2 * cosine - 2), 0.1),
    "narrow": (lambda cosine: np.exp(5 * cosine - 5), 0.1),
}


def run_oracle_attackers(embeddings, is_female, identity):
    """Return the 3-fold balanced accuracies of 8 kernel ridge classifiers and an MLP on first samples."""
    rows = select_first_samples(identity, 1)
    features, is_female = normalize(embeddings[rows]).astype(float), is_female[rows]
    predictions = {}
    for training, test_rows in StratifiedKFold(3, shuffle=True, random_state=0).split(features, is_female):
        for name, prediction in _predict_gender(features[training], is_female[training], features[test_rows]):
            predictions.setdefault(name, np.empty(len(is_female), bool))[test_rows] = prediction
    return {name: balanced_accuracy_score(is_female, prediction) for name, prediction in predictions.items()}


def _predict_gender(training, is_female, probes):
    training, probes = training - training.mean(axis=0), probes - training.mean(axis=0)
    variance, axes = np.linalg.eigh(np.cov(training.T))
    weights, target = (
        np.where(is_female, 0.5 / is_female.mean(), 0.5 / (1 - is_female.mean())),
        np.where(is_female, 1.0, -1.0),
    )
    for view, matrix in (("plain", np.eye(len(axes))), ("whitened", axes / np.sqrt(variance + variance.mean() / 100))):
        first, second = normalize(training @ matrix), normalize(probes @ matrix)
        for name, (kernel, ridge) in KERNELS.items():
            inverse = np.linalg.inv(kernel(first @ first.T) + 1 + np.diag(ridge / weights))
            dual = inverse @ target
            false_rate, true_rate, thresholds = roc_curve(is_female, target - dual / np.diag(inverse))
            yield (
                f"{view} {name}",
                (kernel(second @ first.T) + 1) @ dual >= thresholds[(true_rate - false_rate).argmax()],
            )
    scale = np.sqrt(training.shape[1]) / np.linalg.norm(training, axis=1).mean()
    network = MLPClassifier((256,), alpha=0.01, max_iter=60, random_state=0).fit(
        training * scale, is_female, sample_weight=weights
    )
    yield "mlp", network.predict(probes * scale)


def compute_d_sys(mated, non_mated, bins=30):
    """Return D_sys (Gomez-Barrero et al. 2018) at equal priors, which is 0 for identical score distributions."""
    edges = np.quantile(np.r_[mated, non_mated[:: len(non_mated) // len(mated)]], np.linspace(0, 1, bins + 1))
    edges[[0, -1]] = -np.inf, np.inf
    mated_density, non_mated_density = (np.histogram(scores, edges)[0] / len(scores) for scores in (mated, non_mated))
    return float(
        mated_density @ np.maximum(0, (mated_density - non_mated_density) / (mated_density + non_mated_density))
    )
