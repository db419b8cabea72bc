"""A fitted veil, as a function of unit-length templates and as the nodes of an ONNX graph."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from faceveil.core.arrays import l2_normalize
from faceveil.methods.head import Head
from faceveil.methods.veil.correction import Correction
from faceveil.methods.veil.gates import evaluate_quadratic_forms

# `x` is the template at unit length, and `y` is the output before it is scaled to unit length.
GATED_NODES = """
    u = Gemm(x, matrix, offset)
    q = Gemm(x, gate_matrix, gate_offset)
    flat_products = MatMul(q, gate_forms)
    products = Reshape(flat_products, gate_shape)
    q_row = Unsqueeze(q, row_axis)
    q_column = Transpose<perm=[0, 2, 1]>(q_row)
    form_columns = MatMul(products, q_column)
    forms = Flatten(form_columns)
    logits = Add(forms, gate_bias)
    saturated = Tanh(logits)
    gates = Sub(saturated, gate_mean)
    flat_terms = Gemm(u, correction_matrices, correction_shifts)
    terms = Reshape(flat_terms, correction_shape)
    gate_row = Unsqueeze(gates, row_axis)
    correction_row = MatMul(gate_row, terms)
    correction = Flatten(correction_row)
    y = Add(u, correction)
"""


@dataclass(frozen=True)
class GatedLayer:
    """gates = tanh(q @ forms @ q + bias) - mean, with q = x @ matrix + offset, and the correction that they drive.

    Attributes:
        matrix: (D, Q).
        offset: (Q,).
        forms: (K, Q, Q).
        bias: (K,).
        mean: (K,).
    """

    matrix: np.ndarray
    offset: np.ndarray
    forms: np.ndarray
    bias: np.ndarray
    mean: np.ndarray
    correction: Correction

    def compute_gates(self, unit: np.ndarray) -> np.ndarray:
        """Map templates of unit length, (N, D), to centred gates, (N, K)."""
        return np.tanh(evaluate_quadratic_forms(unit @ self.matrix + self.offset, self.forms) + self.bias) - self.mean


@dataclass(frozen=True)
class Network:
    """u = x @ matrix + offset, with `matrix` of shape (D, d), followed by the gated layer if there is one."""

    matrix: np.ndarray
    offset: np.ndarray
    gated: GatedLayer | None = None

    def transform(self, embeddings: np.ndarray) -> np.ndarray:
        """Map `embeddings`, (N, D), to unkeyed protected templates of unit length, (N, d)."""
        unit = l2_normalize(np.asarray(embeddings, np.float32))
        output = unit @ self.matrix + self.offset
        if layer := self.gated:
            output = layer.correction.apply(output, layer.compute_gates(unit))
        return l2_normalize(output)

    def build_head(self, width: int) -> Head:
        """Return the network as an unkeyed veil head, whose output is zero-padded to the dimension `width`."""
        input_dimension, dimension = self.matrix.shape
        head = (
            Head.from_graph(GATED_NODES, self._list_weights(self.gated), input_dimension, dimension)
            if self.gated
            else Head.affine(self.matrix, self.offset)
        )
        return head.pad_output(width).with_record(method="veil", strength={"direct": dimension})

    def _list_weights(self, layer: GatedLayer) -> dict[str, np.ndarray]:
        return {
            "matrix": self.matrix,
            "offset": self.offset,
            "gate_matrix": layer.matrix,
            "gate_offset": layer.offset,
            "gate_forms": np.hstack(list(layer.forms)),
            "gate_shape": np.array([-1, *layer.forms.shape[:2]], np.int64),
            "gate_bias": layer.bias,
            "gate_mean": layer.mean,
            "row_axis": np.array([1], np.int64),
            "correction_matrices": np.hstack(list(layer.correction.matrices)),
            "correction_shifts": layer.correction.shifts.ravel(),
            "correction_shape": np.array([-1, *layer.correction.shifts.shape], np.int64),
        }


def read_gated_layer(weights: Mapping[str, np.ndarray]) -> GatedLayer | None:
    """Return the layer that `Network.build_head` wrote to `weights`, or None for any other head."""
    if "gate_forms" not in weights:
        return None
    gate_count = len(weights["gate_bias"])
    forms, matrices = (np.array(np.hsplit(weights[name], gate_count)) for name in ("gate_forms", "correction_matrices"))
    correction = Correction(matrices, weights["correction_shifts"].reshape(gate_count, -1))
    return GatedLayer(
        weights["gate_matrix"], weights["gate_offset"], forms, weights["gate_bias"], weights["gate_mean"], correction
    )
