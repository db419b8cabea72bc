"""`faceveil.Recognizer`: verification and identification of single photos against protected templates."""

import os
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from faceveil.api.matching import Gallery, Match, Verification
from faceveil.core.aggregation import aggregate_templates
from faceveil.core.cache import set_cache_enabled
from faceveil.core.errors import FaceveilError
from faceveil.core.parallel import count_cores
from faceveil.core.records import PathLike, Provenance
from faceveil.core.templates import Templates, TemplateSource, load_templates
from faceveil.datasets.photo_files import read_photo
from faceveil.extraction.alignment.cropping import STATUS_NO_FACE, crop_face
from faceveil.extraction.alignment.decoding import Photo, UnusablePhotoError
from faceveil.extraction.backbones.backbone import Backbone
from faceveil.extraction.backbones.catalogue import find_backbone
from faceveil.extraction.backbones.embedding import embed_views, is_valid_embedding
from faceveil.extraction.backbones.engine_selection import generate_probe_crops, select_engine
from faceveil.extraction.backbones.signature import ModelSignature
from faceveil.extraction.backbones.validation import validate_backbone
from faceveil.methods.distribution_check import describe_distribution_shift
from faceveil.methods.head import Head, load_head
from faceveil.metrics.comparators import CosineComparator

AnyPhoto = PathLike | bytes | Image.Image | np.ndarray


class NoFaceError(FaceveilError):
    """The photo was decoded, but no face was detected in it."""


class _SingleCropBackbone(Backbone):
    """A backbone with a batch size of 1. Batches are padded, so a single photo would otherwise cost a full batch."""

    @property
    def signature(self) -> ModelSignature:
        signature = super().signature
        return replace(signature, fixed_batch_size=signature.fixed_batch_size or 1)


class Recognizer:
    """Extracts protected templates from single photos, and compares them with stored ones.

    It is thread-safe, and writes no photo, crop or template to disk.

    Args:
        backbone: An ONNX file, a checkpoint, or the name of a backbone.
        head: A head that was fitted on this backbone's templates, or its ONNX file.
        mirror: Whether to average the embeddings of each crop and its horizontal flip.
        aligned: Whether the photos are aligned face crops already.
        **settings: The backbone's preprocessing, as for `embed`.

    Raises:
        FaceveilError: If the backbone is invalid, is fused with a head, or is not the one that `head` was fitted on.
    """

    def __init__(
        self,
        backbone: Backbone | PathLike,
        head: Head | PathLike,
        *,
        mirror: bool = False,
        aligned: bool = False,
        **settings: Any,
    ) -> None:
        self.head, self._mirror, self._aligned = load_head(head), mirror, aligned
        model = find_backbone(backbone)
        self._backbone = _SingleCropBackbone.parse(model.model_dump() | {"model": model.model.resolve()} | settings)
        self._crop_geometry, self._sha256 = self._backbone.crop_geometry, self._backbone.signature.sha256
        provenance = self._backbone.get_provenance()
        if provenance.protection:
            raise FaceveilError(
                f"{self._backbone.model} is fused with a head already. Give the backbone without a head."
            )
        with set_cache_enabled(False):
            validate_backbone(self._backbone)
            self._check_backbone(provenance)
            self._engine = select_engine(self._backbone)
        # An engine compiles the backbone again for each call in progress, and a server may make any number at once.
        self._executor = ThreadPoolExecutor(count_cores(), "faceveil-backbone")
        # `Templates` are frozen, so the rows of a gallery that is searched repeatedly are checked once.
        # Each gallery holds a shallow copy, and is removed when the caller's object is collected.
        self._galleries: dict[int, Gallery] = {}

    def _check_backbone(self, provenance: Provenance) -> None:
        """Raise FaceveilError unless the head was fitted on this backbone's templates."""
        self.head.check_backbone(
            provenance.backbone, self._backbone.embed(self._backbone.create_blank_crops(1)).shape[1]
        )
        # A head that was fitted on a table records no backbone, so the templates of synthetic faces decide.
        summary = None if self.head.record.backbone else self.head.record.summary
        if summary and describe_distribution_shift(
            summary, self._backbone.embed(generate_probe_crops(self._crop_geometry.side))
        ):
            raise FaceveilError(
                f"The templates of the backbone {self._backbone.model} are unlike those that the head was fitted on. "
                "Give the backbone that made the head's training templates."
            )

    def template(self, photo: AnyPhoto) -> np.ndarray:
        """Return the protected template of one photo.

        Args:
            photo: A file, its bytes, a PIL image, or a uint8 array of shape H×W or H×W×3 (RGB).

        Returns:
            An array of shape (D,), where D is the head's output dimension.

        Raises:
            NoFaceError: If no face is detected.
            FaceveilError: If the photo cannot be decoded, or if the backbone's file has changed.
        """
        try:
            crop, _ = crop_face(_load_photo(photo), self._crop_geometry, None, self._aligned)
        except UnusablePhotoError as error:
            name = os.fspath(photo) if isinstance(photo, str | os.PathLike) else "The photo"
            if str(error) == STATUS_NO_FACE:
                raise NoFaceError(f"{name} shows no face.") from None
            raise FaceveilError(f"{name} is {error}.") from None
        views = self._executor.submit(embed_views, self._backbone, self._engine, self._mirror, crop[None]).result()
        if self._backbone.signature.sha256 != self._sha256:
            raise FaceveilError(f"{self._backbone.model} has changed since it was loaded. Create a new Recognizer.")
        if not is_valid_embedding(views):
            raise FaceveilError(f"{self._backbone.model} gave no embedding for the photo.")
        return self.head.transform_block(views.mean(axis=1))[0]

    def enroll(self, photos: Sequence[AnyPhoto]) -> np.ndarray:
        """Return one protected template of shape (D,): the normalised mean of the templates of one subject's `photos`.

        Raises:
            NoFaceError: If no face is detected in one of the photos.
            FaceveilError: If `photos` is not a list of photos, or if the head's templates cannot be averaged.
        """
        if not isinstance(photos, list | tuple) or not photos:
            raise FaceveilError("enroll takes a list of one or more photos of the same subject.")
        if self.head.comparator.name != CosineComparator.name:
            raise FaceveilError(
                f"The templates of a '{self.head.record.method}' head cannot be averaged, because they are not "
                "compared by cosine similarity. Store the result of `template` for each photo."
            )
        return aggregate_templates(np.array([self.template(photo) for photo in photos]))

    def verify(self, probe: AnyPhoto, stored: TemplateSource, false_match_rate: float = 0.001) -> Verification:
        """Decide whether `probe` is of the same subject as one stored template.

        Args:
            probe: A photo, or the result of `template`.
            stored: One protected template: D or 1×D numbers, their text as pgvector returns it, or a file.
            false_match_rate: The FMR at which to set the threshold.

        Returns:
            The score and the threshold.

        Raises:
            NoFaceError: If no face is detected in `probe`.
            FaceveilError: If a template was not protected by this head, if `stored` is not exactly one template, or if
                the head has no threshold for `false_match_rate`.
        """
        threshold = self.head.threshold(false_match_rate)
        probe_row, references = self._prepare_comparison(probe, stored)
        if len(references.templates) != 1:
            raise FaceveilError(
                f"verify takes one stored template, not {len(references.templates):,}. Use search for several."
            )
        return Verification(
            float(self.head.comparator.paired(probe_row, references.templates.embeddings)[0]), threshold
        )

    def search(self, probe: AnyPhoto, gallery: TemplateSource, false_alarm_rate: float = 0.01) -> list[Match]:
        """Find the subjects of `gallery` that match `probe`. A row without an identity is a separate subject.

        Args:
            probe: A photo, or the result of `template`.
            gallery: Protected templates: a file, `Templates`, N×D numbers, or a list of pgvector's texts.
            false_alarm_rate: The FPIR, which is the probability that a non-mated probe matches any subject.

        Returns:
            One match for each subject whose mean score reaches the threshold, in descending order of score.

        Raises:
            NoFaceError: If no face is detected in `probe`.
            FaceveilError: If a template was not protected by this head, or if the head has no identification
                threshold.
        """
        probe_row, references = self._prepare_comparison(probe, gallery)
        if not len(references.templates):
            return []
        threshold = self.head.search_threshold(false_alarm_rate, references.templates.person_count)
        return references.search(probe_row[0], threshold)

    def _prepare_comparison(self, probe: AnyPhoto, stored: TemplateSource) -> tuple[np.ndarray, Gallery]:
        """Return the probe's template as a 1×D array and the stored templates, after validating both."""
        probe, stored = _parse_vector_text(probe), _parse_vector_text(stored)
        probe_row = self._check_probe(probe) if _is_template(probe) else self.template(probe)[None]
        is_array = not isinstance(stored, Templates | str | os.PathLike)
        references = load_templates(_convert_to_rows(stored, self.head.output_width) if is_array else stored)
        if (gallery := self._galleries.get(id(references))) is None:
            gallery = Gallery.create(self.head, replace(references) if references is stored else references)
            if references is stored:
                self._galleries[id(stored)] = gallery
                weakref.finalize(stored, self._galleries.pop, id(stored), None)
        return probe_row, gallery

    def _check_probe(self, template: Any) -> np.ndarray:
        """Return `template` as a 1×D array, if it is one template that the head protected."""
        probe = Templates(_convert_to_rows(template, self.head.output_width))
        if len(probe) != 1:
            raise FaceveilError(f"The probe must be one photo or one template, not {len(probe):,} templates.")
        try:
            self.head.check_protected(probe)
        except FaceveilError as error:
            raise FaceveilError(f"The probe is not a result of `Recognizer.template`. {error}") from None
        return probe.embeddings


def _parse_vector_text(value: Any) -> Any:
    """Return the vector that `value` holds as pgvector's or PostgreSQL's text, or else `value` itself."""
    if isinstance(value, list | tuple) and any(isinstance(item, str) for item in value[:1]):
        return [_parse_vector_text(item) for item in value]
    if not isinstance(value, str):
        return value
    from faceveil.io.tables.readers import parse_vector  # pyarrow is slow to import.

    return value if (vector := parse_vector(value)) is None else vector


def _is_template(probe: object) -> bool:
    """Return True for a sequence, or an array of shape D or 1×D. Any other array is a photo."""
    if isinstance(probe, np.ndarray):
        return probe.ndim == 1 or (probe.ndim == 2 and len(probe) == 1)
    return isinstance(probe, list | tuple)


def _convert_to_rows(vectors: Any, dimension: int) -> np.ndarray:
    """Return zero, one or several vectors as an N×D array."""
    try:
        return np.atleast_2d(vectors) if np.size(vectors) else np.empty((0, dimension))
    except ValueError:
        raise FaceveilError("The stored templates differ in dimension.") from None


def _load_photo(photo: AnyPhoto) -> Photo:
    if isinstance(photo, str | os.PathLike):
        if not Path(photo).is_file():
            raise FaceveilError(f"There is no photo at {os.fspath(photo)}.")
        return read_photo(Path(photo))
    if isinstance(photo, bytes | bytearray | memoryview):
        return bytes(photo)
    if isinstance(photo, np.ndarray):
        if photo.dtype != np.uint8 or photo.ndim < 2 or not photo.size or photo.shape[2:] not in ((), (3,), (4,)):
            raise FaceveilError(f"A photo's array must be uint8, H×W or H×W×3, not {photo.dtype} {photo.shape}.")
        photo = Image.fromarray(photo)
    if not isinstance(photo, Image.Image):
        raise FaceveilError(f"A photo must be a path, bytes, a PIL image or an array, not {type(photo).__name__}.")
    return photo
