"""A fitted privacy head: one ONNX model, with a record of its training data and its measured performance."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import onnxruntime
from pydantic import ValidationError

from faceveil.core.arrays import allocate_array, iterate_blocks, l2_normalize
from faceveil.core.errors import FaceveilError, describe_rows
from faceveil.core.parallel import create_progress_bar, map_threads
from faceveil.core.records import BackboneRecord, PathLike, Protection, Provenance, is_same_backbone
from faceveil.core.templates import Templates
from faceveil.io.onnx_models import build_model, create_session, read_model_record, save_model_with_record
from faceveil.methods import METHODS, get_comparator
from faceveil.methods.distribution_check import (
    FOREIGN_SUBSPACE_MESSAGE,
    MAX_ROUNDING_SHARE,
    SubspaceCheck,
    build_key_check,
    build_row_check,
    describe_distribution_shift,
    find_invalid_input_rows,
    find_invalid_output_rows,
)
from faceveil.methods.keys import (
    KEY_TENSOR_NAME,
    compute_content_id,
    generate_key,
    generate_random_integers,
    read_model_weights,
    replace_model_key,
)
from faceveil.methods.record import HeadRecord
from faceveil.methods.rezgui_heads import TORCH_SUFFIXES, read_rezgui_graph
from faceveil.methods.training_hashes import find_training_samples
from faceveil.metrics.comparators import CosineComparator
from faceveil.metrics.results import GalleryThreshold
from faceveil.metrics.tail import NonMatedTail
from faceveil.metrics.thresholds import convert_to_tail, interpolate_fmr_threshold

INPUT_NAME, SHUFFLE_KEYS, OUTPUT_NAME = "embeddings", "keys", "protected"
BLOCK_ROW_COUNT = 512
MAX_HEAD_BYTES = 1 << 30


@dataclass(frozen=True)
class Head:
    """A function from N×D templates to N×E protected templates.

    Attributes:
        model: The serialized ONNX model.
        record: The method, its options, the training data and the metrics.
    """

    model: bytes = field(repr=False)
    record: HeadRecord = field(default_factory=HeadRecord, repr=False)

    @classmethod
    def from_graph(
        cls, nodes: str, weights: dict[str, np.ndarray], width: int, output_width: int, shuffle_keys: int = 0
    ) -> "Head":
        """Build a head from ONNX nodes in text syntax.

        Args:
            nodes: They map `x`, the L2-normalized input, to `y`, which is L2-normalized in turn.
            weights: The initializers that `nodes` refer to, by name.
            width: The input dimension D.
            output_width: The output dimension E.
            shuffle_keys: The number of fresh random integers that a randomized method receives for each template.
        """
        inputs = f"float[N,{width}] {INPUT_NAME}" + (
            f", int64[N,{shuffle_keys}] {SHUFFLE_KEYS}" if shuffle_keys else ""
        )
        text = f"""head ({inputs}) => (float[N,{output_width}] {OUTPUT_NAME}) {{
            x = LpNormalization<axis=1>({INPUT_NAME})
            {nodes}
            {OUTPUT_NAME} = LpNormalization<axis=1>(y)
        }}"""
        return cls(build_model(text, weights))

    @classmethod
    def affine(cls, matrix: np.ndarray, offset: np.ndarray) -> "Head":
        """Build the head that computes `x @ matrix + offset`, for a D×E `matrix` and an `offset` of shape (E,)."""
        return cls.from_graph("y = Gemm(x, matrix, offset)", {"matrix": matrix, "offset": offset}, *matrix.shape)

    def __reduce__(self) -> tuple[type["Head"], tuple[bytes, HeadRecord]]:
        """Pickle and copy the fields only, because the cached onnxruntime session cannot be pickled."""
        return type(self), (self.model, self.record)

    @cached_property
    def _session(self) -> onnxruntime.InferenceSession:
        return create_session(self.model)

    @property
    def width(self) -> int:
        """The input dimension D."""
        return self._session.get_inputs()[0].shape[1]

    @property
    def output_width(self) -> int:
        """The output dimension E."""
        return self._session.get_outputs()[0].shape[1]

    @cached_property
    def id(self) -> str:
        """The identifier of the weights, which does not depend on the key."""
        return self.record.id or compute_content_id(self.model)

    @property
    def protection(self) -> Protection:
        """The record that templates protected by this head carry."""
        return Protection(method=self.record.method, layout=self.record.layout, head=self.id, key=self.record.key)

    @property
    def comparator(self) -> CosineComparator:
        """The comparator for this head's protected templates."""
        return get_comparator(Provenance(protection=self.protection))

    def with_record(self, **fields: object) -> "Head":
        """Return a copy of this head whose record has the given `fields`."""
        return replace(self, record=HeadRecord.model_validate(dict(self.record) | fields))

    def transform(self, embeddings: np.ndarray) -> np.ndarray:
        """Return the protected float32 values (N×E) of `embeddings` (N×D), without validating the input."""
        protected = allocate_array(len(embeddings), self.output_width)

        def transform_rows(rows: slice) -> None:
            protected[rows] = self.transform_block(embeddings[rows])

        for block in create_progress_bar(iterate_blocks(embeddings, protected), "Protecting", unit="block"):
            starts = range(block.start, block.stop, BLOCK_ROW_COUNT)
            map_threads(transform_rows, [slice(start, min(start + BLOCK_ROW_COUNT, block.stop)) for start in starts])
        return protected

    def transform_block(self, embeddings: np.ndarray) -> np.ndarray:
        """Return the result of `transform` for `embeddings` that fit in memory, in one call of the model."""
        embeddings_input, *key_inputs = self._session.get_inputs()
        inputs = {
            key_input.name: generate_random_integers(len(embeddings), key_input.shape[1]) for key_input in key_inputs
        }
        return self._session.run(None, {embeddings_input.name: np.ascontiguousarray(embeddings, np.float32), **inputs})[
            0
        ]

    def check_backbone(self, backbone: BackboneRecord | None, width: int) -> None:
        """Raise FaceveilError unless `backbone` and the dimension `width` match this head's training templates."""
        if width != self.width:
            raise FaceveilError(
                f"The head expects templates of dimension {self.width}, and these have dimension {width}."
            )
        if not is_same_backbone(self.record.backbone, backbone):
            raise FaceveilError(
                f"The head was fitted on templates of the backbone {self.record.backbone}, and these come "
                f"from {backbone} or another preprocessing. Fit a head for them."
            )

    @cached_property
    def input_check(self) -> SubspaceCheck | None:
        """The check that each unprotected template passes. None if the record has no summary."""
        return build_row_check(self.record.summary, self.width) if self.record.summary else None

    @cached_property
    def key_check(self) -> SubspaceCheck | None:
        """The check that each protected template passes. None if a template's values cannot prove its key."""
        return build_key_check(self)

    def check_input(self, templates: Templates, first_row: int = 0) -> None:
        """Raise FaceveilError unless every row is unprotected, and from this head's backbone.

        Args:
            templates: The templates to check.
            first_row: The index of their first row in the whole table, for the error message.
        """
        check_unprotected(templates)
        self.check_backbone(templates.record.backbone, templates.width)
        # If both records name their backbone, that comparison is more reliable than a statistical test.
        if (self.record.backbone and templates.record.backbone) or not self.record.summary:
            return
        invalid = find_invalid_input_rows(self, templates.embeddings)
        cause = describe_distribution_shift(self.record.summary, templates.embeddings)
        if invalid.any():
            raise FaceveilError(
                f"{_describe_invalid_rows(invalid, first_row)} unlike those that the head was fitted on: "
                f"{cause or FOREIGN_SUBSPACE_MESSAGE}. Remove those rows, or embed their samples again."
            )
        if cause:
            raise FaceveilError(f"These templates are unlike those that the head was fitted on: {cause}.")

    def check_protected(self, templates: Templates, first_row: int = 0) -> None:
        """Raise FaceveilError if the record or any row shows that this head, under this key, did not protect them."""
        self.check_provenance(templates.record)
        if templates.width != self.output_width:
            raise FaceveilError(
                f"The head outputs templates of dimension {self.output_width}, and these have {templates.width}."
            )
        self._reject_rows_of_other_key(find_invalid_output_rows(self, templates.embeddings), first_row)

    def _reject_rows_of_other_key(self, invalid: np.ndarray, first_row: int) -> None:
        if invalid.any():
            raise FaceveilError(
                f"{_describe_invalid_rows(invalid, first_row)} not protected by {self.protection}: they are "
                "unprotected, or not under its key."
            )

    def check_provenance(self, provenance: Provenance) -> None:
        """Raise FaceveilError if `provenance` shows that this head, under this key, did not protect the templates."""
        if provenance.protection is None and provenance.backbone is not None:
            raise FaceveilError("These templates are not protected. Protect them with the head first.")
        if provenance.protection is not None and not provenance.protection.matches(self.protection):
            raise FaceveilError(
                f"These templates were protected by {provenance.protection}, and this is {self.protection}."
            )

    def protect(self, templates: Templates, first_row: int = 0) -> Templates:
        """Validate `templates`, and return the same rows and labels, protected. See `check_input` for `first_row`."""
        self.check_input(templates, first_row)
        if self.record.adds_mirror and (views := templates.views) is not None:
            return self._replace_with_protected(
                templates, l2_normalize(self.transform(views[:, 0]) + self.transform(views[:, 1]))
            )
        return self._replace_with_protected(templates, self.transform(templates.embeddings))

    def renew(self, templates: Templates, old: "Head", first_row: int = 0, assume_key: bool = False) -> Templates:
        """Return templates that `old` protected, as this head would have protected them.

        Args:
            templates: The protected templates. Each row is checked against the key of `old`.
            old: A head that differs from this one in its key alone.
            first_row: The index of their first row in the whole table, for error messages.
            assume_key: Accept templates whose key neither their record nor their values can prove.
        """
        if old.id != self.id:
            raise FaceveilError("The two heads differ in more than their key. Make the new one with `faceveil rekey`.")
        old.check_protected(templates, first_row)
        if not (old.key_check or templates.record.protection or assume_key):
            raise FaceveilError(
                f"These templates record no key, and their values cannot prove that {old.protection} protected them. "
                "Renewal from a wrong key destroys them. If it is their key, give --assume-key (assume_key=True)."
            )
        renewed, outside_key = allocate_array(len(templates), self.output_width), np.empty(len(templates), bool)
        for block in iterate_blocks(templates.embeddings, renewed):
            unkeyed = l2_normalize(templates.embeddings[block]) @ old.key.T
            outside_key[block] = np.einsum("ij,ij->i", unkeyed, unkeyed) < 1 - MAX_ROUNDING_SHARE
            renewed[block] = l2_normalize(unkeyed) @ self.key
        old._reject_rows_of_other_key(outside_key, first_row)
        return self._replace_with_protected(templates, renewed)

    def _replace_with_protected(self, templates: Templates, protected: np.ndarray) -> Templates:
        record = templates.record.copy_with(
            protection=self.protection, drawn=templates.record.drawn or self.record.drawn
        )
        return replace(templates, embeddings=protected, views=None, record=record)

    @cached_property
    def key(self) -> np.ndarray:
        """The matrix that is applied last. For an unkeyed head it is the identity, or it pads the output with zeros."""
        return read_model_weights(self.model).get(KEY_TENSOR_NAME, np.eye(self.output_width, dtype=np.float32))

    @property
    def can_be_keyed(self) -> bool:
        """True for a built-in method that is compared by cosine similarity, the only score that a key preserves."""
        return self.record.method in METHODS and self.comparator.name == CosineComparator.name

    def with_new_key(self) -> "Head":
        """Return this head with a new random key, instead of any key that it has."""
        if not self.can_be_keyed:
            raise FaceveilError(
                f"A '{self.record.method}' head takes no key: only built-in methods that use cosine similarity do."
            )
        key = generate_key(*self.key.shape)
        return Head(
            replace_model_key(self.model, key), self.record.copy_with(id=self.id, key=compute_content_id(key.tobytes()))
        )

    def pad_output(self, width: int) -> "Head":
        """Return an unkeyed head whose output is zero-padded to `width`. A key then mixes all `width` values."""
        return replace(self, model=replace_model_key(self.model, np.eye(self.output_width, width)))

    def without_key(self) -> "Head":
        """Return the head without its key, as an attacker who has the key uses it. Its scores are the same."""
        if not self.can_be_keyed:
            return self
        return Head(replace_model_key(self.model, None), self.record.copy_with(id=self.id, key=None))

    def find_training_subjects(self, templates: Templates) -> np.ndarray:
        """Return a boolean mask, (N,), of the rows of each subject with a template in this head's training data."""
        return np.isin(templates.person, templates.person[find_training_samples(self.record, templates.embeddings)])

    def threshold(self, false_match_rate: float) -> float:
        """Return the verification threshold for the FMR `false_match_rate`, interpolated from the record."""
        return interpolate_fmr_threshold(self.record.get_thresholds().threshold_at_far or {}, false_match_rate)

    @cached_property
    def non_mated_tail(self) -> NonMatedTail | None:
        """The tail of the non-mated scores of held-out subjects. None if the record has too few thresholds."""
        recorded = self.record.get_thresholds()
        return recorded.non_mated_tail or convert_to_tail(recorded.search, recorded.threshold_at_far or {})

    def estimate_search_threshold(self, false_alarm_rate: float, gallery_size: int) -> GalleryThreshold:
        """Return the result of `search_threshold`, with the 95 % interval of the FPIR at that threshold."""
        if self.non_mated_tail is None:
            raise FaceveilError(
                "The head has no identification threshold, because its record has too few non-mated scores. Take one "
                "from `faceveil audit --gallery-size`, or fit a head on more subjects."
            )
        return self.non_mated_tail.compute_gallery_threshold(false_alarm_rate, gallery_size)

    def search_threshold(self, false_alarm_rate: float, gallery_size: int) -> float:
        """Return the identification threshold for the FPIR `false_alarm_rate` and `gallery_size` subjects."""
        threshold = self.estimate_search_threshold(false_alarm_rate, gallery_size).threshold
        assert threshold is not None
        return threshold

    def save(self, path: PathLike, force: bool = False) -> None:
        """Write the head to `path`. A file that holds a key or protected templates is replaced only with `force`."""
        import onnx  # Slow to import, and protecting does not need it.

        model = onnx.load_from_string(self.model)
        del model.metadata_props[:]
        save_model_with_record(model, self.record.copy_with(id=self.id).to_json(), path, force)

    @classmethod
    def load(cls, path: PathLike) -> "Head":
        """Load a head that faceveil saved, any ONNX model from N×D to N×E, or a `.pth` head of Rezgui et al."""
        path = Path(path)
        if not path.is_file():
            raise FaceveilError(f"There is no head at {path}.")
        if path.stat().st_size > MAX_HEAD_BYTES:
            raise FaceveilError(f"{path} is larger than the limit of {MAX_HEAD_BYTES >> 30} GiB for a head.")
        if path.suffix.lower() in TORCH_SUFFIXES:
            return cls.from_graph(*read_rezgui_graph(path)).with_record(adds_mirror=True)
        model = path.read_bytes()
        try:
            session = create_session(model)
        except Exception:  # onnxruntime's errors share no other base class.
            raise FaceveilError(f"{path} is not a head. Make one with `faceveil fit`.") from None
        shapes = [tensor.shape for tensor in (*session.get_inputs()[:1], *session.get_outputs()[:1])]
        if [len(shape) == 2 and isinstance(shape[1], int) for shape in shapes] != [True, True]:
            raise FaceveilError(f"{path} is not a head, which maps N×D templates to N×E, with D and E fixed.")
        try:
            head = cls(model, HeadRecord.model_validate(read_model_record(session, path)))
        except ValidationError as error:
            raise FaceveilError(f"{path} has a damaged record: {error.errors()[0]['loc']}.") from None
        vars(head)["_session"] = session
        return head


def load_head(source: Head | PathLike) -> Head:
    """Return `source` if it is a head, and otherwise load the head at that path."""
    return source if isinstance(source, Head) else Head.load(source)


def check_unprotected(templates: Templates) -> None:
    """Raise FaceveilError if the record of `templates` shows that they are protected."""
    if protection := templates.record.protection:
        raise FaceveilError(f"These templates are already protected, by the method '{protection.method}'.")


def _describe_invalid_rows(invalid: np.ndarray, first_row: int) -> str:
    """Return the subject and verb of an error message, from the mask of a block that starts at `first_row`."""
    indices = (first_row + np.flatnonzero(invalid)).tolist()
    return (
        f"In rows {first_row + 1:,} to {first_row + len(invalid):,}, {len(indices):,} "
        f"{'template' if len(indices) == 1 else 'templates'} ({describe_rows(indices)}) "
        f"{'is' if len(indices) == 1 else 'are'}"
    )
