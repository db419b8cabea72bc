"""The attacker that trains a perceptron with one hidden layer.

It has the loss, the initialisation and the optimiser of scikit-learn's `MLPClassifier`, whose overhead in each step is
larger than the step itself.
"""

import numpy as np
from scipy.special import softmax

from faceveil.attacks.features import Features
from faceveil.attacks.protocol import LabelledFeatures, Scorer, to_class_columns
from faceveil.core.arrays import l2_normalize

# The network overfits after about this many epochs on a few thousand subjects.
EPOCHS, HIDDEN_UNITS, MAX_BATCH_SIZE = 15, 128, 128
LEARNING_RATE, L2_PENALTY = 3e-3, 0.05
MEAN_DECAY, VARIANCE_DECAY, ADAM_EPSILON = 0.9, 0.999, 1e-8
# The norm of the network's inputs, at which its initial weights give activations of about unit variance.
INPUT_NORM = 8


def fit_neural_network(training: LabelledFeatures, epochs: int = EPOCHS) -> Scorer:
    """Fit the perceptron on the whitened features and the norm. Its scores are logits."""
    inputs, rng = _build_inputs(training.features), np.random.default_rng(0)
    # Two classes need only one logit.
    shapes = (inputs.shape[1], HIDDEN_UNITS), (HIDDEN_UNITS + 1, 1 if training.classes == 2 else training.classes)
    layers = [(rng.uniform(-1, 1, shape) * np.sqrt(6 / sum(shape))).astype(np.float32) for shape in shapes]
    moments = [np.zeros((2, *shape), np.float32) for shape in shapes]
    batch_size = min(MAX_BATCH_SIZE, max(1, len(training) // 8))
    row_order = np.concatenate([rng.permutation(len(training)) for _ in range(epochs)])
    for step, start in enumerate(range(0, len(row_order), batch_size), 1):
        rows = row_order[start : start + batch_size]
        gradients = compute_gradients(layers, inputs[rows], training.targets[rows] > 0, training.weights[rows])
        for layer, gradient, (mean, variance) in zip(layers, gradients, moments, strict=True):
            _apply_adam_step(layer, gradient, mean, variance, step)
    return lambda probes: {"mlp": _compute_activations(layers, _build_inputs(probes))[1]}


def compute_gradients(
    layers: list[np.ndarray], inputs: np.ndarray, is_class: np.ndarray, weights: np.ndarray
) -> list[np.ndarray]:
    """Return the gradient of the weighted mean cross-entropy and the L2 penalty for each of the two `layers`.

    Args:
        layers: The two weight matrices. The last row of each is its bias, which has no penalty.
        inputs: Shape (B, D + 1), with a last column of ones.
        is_class: Shape (B, classes). True for each row's class.
        weights: Shape (B,). The weight of each row.
    """
    hidden, logits = _compute_activations(layers, inputs)
    errors = ((softmax(logits, axis=1) - is_class) * (weights / weights.sum())[:, None])[:, -layers[1].shape[1] :]
    gradients = [inputs.T @ ((errors @ layers[1][:-1].T) * (hidden[:, :-1] > 0)), hidden.T @ errors]
    for layer, gradient in zip(layers, gradients, strict=True):
        gradient[:-1] += L2_PENALTY / weights.sum() * layer[:-1]
    return gradients


def _build_inputs(features: Features) -> np.ndarray:
    return _append_ones(np.hstack([l2_normalize(features.whitened) * INPUT_NORM, features.length]))


def _append_ones(values: np.ndarray) -> np.ndarray:
    return np.hstack([values, np.ones((len(values), 1), values.dtype)])


def _compute_activations(layers: list[np.ndarray], inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the hidden activations with a last column of ones, and one logit for each class."""
    hidden = _append_ones(np.maximum(inputs @ layers[0], 0))
    return hidden, to_class_columns(hidden @ layers[1])


def _apply_adam_step(
    layer: np.ndarray, gradient: np.ndarray, mean: np.ndarray, variance: np.ndarray, step: int
) -> None:
    """Update `layer` and the running sums `mean` and `variance` in place. `gradient` is overwritten."""
    mean *= MEAN_DECAY
    mean += gradient
    variance *= VARIANCE_DECAY
    # The epsilon also keeps the variance of an inactive unit from becoming subnormal, which is slow.
    variance += np.square(gradient, out=gradient)
    variance += ADAM_EPSILON**2
    mean_scale, variance_scale = ((1 - decay) / (1 - decay**step) for decay in (MEAN_DECAY, VARIANCE_DECAY))
    update = np.divide(mean, np.sqrt(variance, out=gradient), out=gradient)
    update *= LEARNING_RATE * mean_scale / variance_scale**0.5
    layer -= update
