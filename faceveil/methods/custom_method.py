"""A method that is defined in a Python file of the user's project.

The file is run only if `params.yaml` names it. A head records the file's name, but loading a head never opens that
file.
"""

import inspect
import logging
import random
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from faceveil.core.arrays import l2_normalize, validate_embeddings
from faceveil.core.errors import FaceveilError
from faceveil.core.templates import Templates
from faceveil.methods import DETERMINISTIC_OPTION, METHOD_REGISTRY
from faceveil.methods.head import Head
from faceveil.methods.options import CustomMethodOptions
from faceveil.methods.project_files import run_project_file, wrap_function
from faceveil.methods.protocol import Candidate, Method
from faceveil.methods.record import Strength
from faceveil.metrics.comparators import CosineComparator

UNNORMALIZED_INPUT_NAME = "faceveil_embeddings"
SUPPORTED_RESULTS = (
    "a D×E matrix, a (matrix, offset) pair, a torch module, ONNX bytes, or a dictionary of those by strength"
)
# A head and its comparator are validated on this many templates, before any long computation uses them.
EXAMPLE_ROW_COUNT = 32
# A non-empty layout tells every reader of a head or its templates that they are not compared by cosine similarity.
CUSTOM_COMPARATOR_LAYOUT = {"own_comparator": 1}
ScoreFunction = Callable[[np.ndarray, np.ndarray], Any]

# Scores may differ by this much through rounding alone, on the scale from −1 to 1.
SCORE_TOLERANCE = 1e-3
# Without `score_pairs`, pair scores are the diagonals of matrices of this size, which balances waste against calls.
DIAGONAL_BLOCK_SIZE = 32


class CustomComparator(CosineComparator):
    """A user's score functions as a comparator. A missing function is derived from the other one.

    Scores are mapped linearly from `score_range`, (worst, best), to [-1, 1], which every metric assumes.
    """

    def __init__(
        self,
        file: Path,
        score_pairs_function: ScoreFunction | None,
        score_matrix_function: ScoreFunction | None,
        score_range: Any,
        slow: bool,
    ) -> None:
        self.name, self.slow = f"the comparator of {file.name}", slow
        self._file, self._score_pairs, self._score_matrix = file, score_pairs_function, score_matrix_function
        try:
            self._worst, self._best = map(float, score_range)
        except (TypeError, ValueError):
            self._worst = self._best = np.nan
        if not 0 < abs(self._best - self._worst) < np.inf:
            raise FaceveilError(f"{file}: SCORE_RANGE must be two finite numbers, the worst score and the best.")

    def paired(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        if self._score_pairs:
            return self._compute_scores(self._score_pairs, first, second, (len(first),))
        blocks = (slice(start, start + DIAGONAL_BLOCK_SIZE) for start in range(0, len(first), DIAGONAL_BLOCK_SIZE))
        return np.concatenate(
            [np.empty(0, np.float32), *(self.matrix(first[block], second[block]).diagonal() for block in blocks)]
        )

    def matrix(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        if self._score_matrix:
            return self._compute_scores(self._score_matrix, first, second, (len(first), len(second)))
        score_rows = [self.paired(np.broadcast_to(row, second.shape), second) for row in first]
        return np.array(score_rows, np.float32).reshape(len(first), len(second))

    def validate_scores(self, non_mated: np.ndarray) -> None:
        """Raise FaceveilError if the scores of `non_mated` templates (N×E) are inconsistent or inverted.

        Either fault would give plausible but wrong metrics.
        """
        scores = self.matrix(non_mated, non_mated)
        if not np.allclose(
            self.paired(non_mated[1:], non_mated[:-1]), scores.diagonal(-1), rtol=0, atol=SCORE_TOLERANCE
        ):
            raise FaceveilError(
                f"{self._file}: the score of a pair must depend on that pair alone, and be the same by "
                "score_pairs and score_matrix."
            )
        if scores.diagonal().mean() < scores.mean():
            raise FaceveilError(
                f"{self._file}: a template scores worse against itself than against non-mated templates. For a "
                "distance, give "
                "the largest value first, as in SCORE_RANGE = (2, 0)."
            )

    def _compute_scores(
        self, function: ScoreFunction, first: np.ndarray, second: np.ndarray, shape: tuple[int, ...]
    ) -> np.ndarray:
        # The function receives copies, since it may modify its arguments.
        raw_scores = np.asarray(function(first.copy(), second.copy()))
        if raw_scores.shape != shape or raw_scores.dtype.kind not in "fiub":
            raise FaceveilError(
                f"{self._file}: {function.__name__} must return numbers of shape {shape}, "
                f"and returned {raw_scores.dtype} {raw_scores.shape}."
            )
        scores = (raw_scores.astype(float) - self._worst) * (2 / (self._best - self._worst)) - 1
        if (is_out_of_range := ~(np.abs(scores) <= 1 + SCORE_TOLERANCE)).any():
            raise FaceveilError(
                f"{self._file}: {function.__name__} returned {raw_scores[is_out_of_range][0]:g}, which is not "
                f"between {self._worst:g} and {self._best:g}. Set SCORE_RANGE = (worst, best) in that file."
            )
        return scores.clip(-1, 1).astype(np.float32)


@dataclass(frozen=True)
class CustomMethod(Method):
    """The method that the user's `file` defines, by its `fit` function and its optional score functions."""

    options_type = CustomMethodOptions
    file: Path
    fit_function: Callable[..., Any]
    comparator: CustomComparator | None
    is_deterministic: bool

    def fit(self, train: Templates, options: CustomMethodOptions) -> Iterator[Candidate]:
        labels = train.attributes[options.attribute].codes.astype(int)
        settings = dict(options.settings)
        if "seed" in {*settings, *inspect.signature(self.fit_function).parameters}:
            settings["seed"] = options.seed
        _seed_global_generators(options.seed)
        results = self.fit_function(l2_normalize(train.embeddings), labels, train.person.copy(), **settings)
        if isinstance(results, Mapping) and not results:
            raise FaceveilError(f"{self.file}: fit returned an empty dictionary, which has no strength.")
        examples = train.select_first_samples(1).embeddings[:EXAMPLE_ROW_COUNT]
        for key, result in results.items() if isinstance(results, Mapping) else [(None, results)]:
            head = _convert_result(result, examples, self.file)
            head = head.with_record(options={DETERMINISTIC_OPTION: self.is_deterministic})
            if self.comparator:
                self.comparator.validate_scores(head.transform(examples))
                head = head.with_record(layout=CUSTOM_COMPARATOR_LAYOUT)
            strength: Strength = {} if key is None else {"strength": key if isinstance(key, int | float) else str(key)}
            yield Candidate(strength, head)

    def create_comparator(self, layout: Mapping[str, int]) -> CosineComparator:
        if self.comparator is None:
            raise FaceveilError(
                f"These templates are compared by a function in {self.file.name}, but {self.file} defines neither "
                "score_pairs nor score_matrix."
            )
        return self.comparator


@cache
def load_custom_method(file: Path) -> CustomMethod:
    """Run `file` and register its method, so that this process compares its heads' templates by its comparator."""
    namespace = run_project_file(file, "own_methods")
    fit, score_pairs, score_matrix = (
        wrap_function(namespace.get(name), file) for name in ("fit", "score_pairs", "score_matrix")
    )
    if fit is None:
        raise FaceveilError(f"{file} must define a function fit(embeddings, labels, people).")
    comparator = None
    if score_pairs or score_matrix:
        score_range, is_slow = namespace.get("SCORE_RANGE", (-1, 1)), bool(namespace.get("SLOW"))
        comparator = CustomComparator(file, score_pairs, score_matrix, score_range, is_slow)
    elif unused := namespace.keys() & {"SLOW", "SCORE_RANGE"}:
        raise FaceveilError(f"{file} sets {min(unused)}, but defines neither score_pairs nor score_matrix.")
    METHOD_REGISTRY[file.name] = method = CustomMethod(file, fit, comparator, bool(namespace.get("DETERMINISTIC")))
    return method


def _seed_global_generators(seed: int) -> None:
    """Seed the global generators of Python and numpy, and that of torch if the user's file has imported it."""
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def _convert_result(result: Any, examples: np.ndarray, file: Path) -> Head:
    """Convert the `result` of the `fit` function in `file` to a head, and validate it on `examples` (N×D)."""
    try:
        head = _build_head(result, examples.shape[1])
        protected = validate_embeddings(head.transform_block(examples))
        if protected.shape != (len(examples), head.output_width) or head.width != examples.shape[1]:
            raise FaceveilError("It must map N×D templates to N×E templates, with D and E fixed.")
    except Exception as error:  # The errors of torch, onnx and onnxruntime share no other base class.
        reason = str(error).strip().partition("\n")[0]
        raise FaceveilError(
            f"{file}: the result of fit is not a head for templates of dimension {examples.shape[1]}. {reason}"
        ) from None
    return head


def _build_head(result: Any, dimension: int) -> Head:
    if isinstance(result, bytes):
        return _prepend_normalization(onnx.load_from_string(result))
    if hasattr(result, "state_dict"):
        return _prepend_normalization(_export_module(result, dimension))
    matrix, offset = result if isinstance(result, tuple) and len(result) == 2 else (result, 0)
    if not isinstance(matrix, np.ndarray):
        raise FaceveilError(f"It is of type {type(matrix).__name__}, and must be {SUPPORTED_RESULTS}.")
    if matrix.ndim != 2 or len(matrix) != dimension:
        raise FaceveilError(f"The matrix has shape {matrix.shape}, and must have {dimension} rows.")
    return Head.affine(matrix.astype(float), np.zeros(matrix.shape[1]) + offset)


def _export_module(module: Any, dimension: int) -> onnx.ModelProto:
    import torch  # Slow to import, and a method that returns matrices does not need it.

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    example, module = (torch.ones(2, dimension),), module.eval().to("cpu", torch.float32)
    with warnings.catch_warnings(action="ignore"):
        model = torch.onnx.export(module, example, dynamic_shapes=({0: "N"},), dynamo=True, verbose=False).model_proto
    # The exporter records each node's stack trace, which contains this machine's paths.
    for part in (model.graph, *model.graph.node, *model.graph.value_info, *model.graph.initializer):
        part.ClearField("metadata_props")
    return model


def _prepend_normalization(model: onnx.ModelProto) -> Head:
    """Return a head that L2-normalizes the input of `model`, because `fit` received normalized templates."""
    model_input = model.graph.input[0]
    model.graph.node.insert(
        0, onnx.helper.make_node("LpNormalization", [UNNORMALIZED_INPUT_NAME], [model_input.name], axis=1)
    )
    model_input.name = UNNORMALIZED_INPUT_NAME
    return Head(model.SerializeToString())
