"""The `Backbone` class: an ONNX face-recognition model with its preprocessing and licence."""

import hashlib
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import Field

from faceveil.core.errors import FaceveilError, format_truncated_list
from faceveil.core.records import BackboneRecord, Provenance, Settings
from faceveil.extraction.alignment.cropping import CropGeometry
from faceveil.extraction.backbones.engines import PORTABLE_ENGINE, Engine, InferenceError
from faceveil.extraction.backbones.signature import PREPROCESSING_FIELDS, ModelSignature, read_model_signature

# Small batches keep a network's activations in the CPU cache, whereas a GPU needs large batches.
CPU_BATCH_SIZE, GPU_BATCH_SIZE = 8, 128


class Backbone(Settings):
    """An ONNX face-recognition model. Its input is (pixel − `mean`) / `deviation`, in the order `channels`."""

    model: Path
    licence: str = "not stated"
    channels: Literal["rgb", "bgr"] = "rgb"
    mean: float = 127.5
    deviation: float = Field(default=127.5, gt=0)
    crop: Literal["five-point", "box"] = "five-point"
    # Needed only if the model has several outputs, and their names and shapes do not identify the embedding.
    embedding_output: str | None = None
    # True disables reduced-precision engines.
    float32: bool = False

    @property
    def signature(self) -> ModelSignature:
        """The model's input, outputs and files."""
        return read_model_signature(self.model)

    @property
    def crop_geometry(self) -> CropGeometry:
        """The size and style of the crops that the model expects."""
        return CropGeometry(max(self.signature.height, self.signature.width), self.crop)

    @property
    def output(self) -> str:
        """The name of the model's output that is the embedding."""
        signature = self.signature
        names = (self.embedding_output,) if self.embedding_output else signature.candidate_outputs
        if len(names) != 1 or names[0] not in signature.outputs:
            raise FaceveilError(
                f"{self.model} has the outputs {format_truncated_list(signature.outputs)}. Specify the embedding "
                "with --embedding-output, or `embedding_output` in params.yaml."
            )
        return names[0]

    @property
    def record(self) -> BackboneRecord:
        """The description that is stored with templates, by which a head identifies its backbone's templates."""
        digest = self.signature.sha256
        if self.output != self.signature.outputs[0]:  # Another output gives other templates.
            digest = hashlib.sha256(f"{digest} {self.output}".encode()).hexdigest()
        return BackboneRecord(
            name=self.model.stem, sha256=digest, **self.model_dump(include={"licence", *PREPROCESSING_FIELDS})
        )

    def get_provenance(self, engine: Engine = PORTABLE_ENGINE) -> Provenance:
        """Return the provenance of the templates that this backbone computes on `engine`.

        Raises:
            FaceveilError: If the model is fused with a head that was fitted with different preprocessing.
        """
        provenance, required = self.signature.fused or Provenance(), self.signature.preprocessing
        if provenance.protection and (
            mismatched_keys := [key for key in sorted(required) if getattr(self, key) != required[key]]
        ):
            required_text = ", ".join(f"{key} {required[key]}" for key in mismatched_keys)
            raise FaceveilError(
                f"{self.model} is fused with a head that was fitted with {required_text}. Remove the override."
            )
        backbone = provenance.backbone or self.record
        return provenance.copy_with(backbone=backbone.copy_with(engine=engine.name, precision=engine.precision))

    def create_blank_crops(self, count: int) -> np.ndarray:
        """Return `count` black uint8 crops of the size that the model expects."""
        return np.zeros((count, self.crop_geometry.side, self.crop_geometry.side, 3), np.uint8)

    def embed(self, crops: np.ndarray, engine: Engine = PORTABLE_ENGINE, batch_size: int | None = None) -> np.ndarray:
        """Return the N×D float32 embeddings of `crops`.

        Args:
            crops: N×S×S×3 uint8 RGB crops of the geometry that the model expects. N must be at least 1.
            engine: The inference engine.
            batch_size: By default the model's fixed batch size, or else the fastest one for `engine`.
        """
        signature, output, side = self.signature, self.output, crops.shape[1]
        # A narrower input, such as 112×96, is the middle of the square.
        top, left = (side - signature.height) // 2, (side - signature.width) // 2
        crops = crops[:, top : top + signature.height, left : left + signature.width]
        crops = crops[..., ::-1] if self.channels == "bgr" else crops
        crops = np.ascontiguousarray(crops.transpose(0, 3, 1, 2) if signature.channels_first else crops)
        batch_size = batch_size or signature.fixed_batch_size or (GPU_BATCH_SIZE if engine.device else CPU_BATCH_SIZE)
        embeddings = []
        try:
            run_inference = engine.load(
                signature.files[0], signature.file_stamp, output, (batch_size, *crops.shape[1:])
            )
            for start in range(0, len(crops), batch_size):
                # Every batch is padded to full size, so that an embedding does not depend on the number of crops.
                batch: np.ndarray = np.take(crops, range(start, start + batch_size), 0, mode="clip").astype(
                    signature.input_type
                )
                if signature.input_type != np.uint8:
                    batch -= self.mean
                    batch /= self.deviation
                embeddings.append(run_inference(batch).reshape(batch_size, -1))
        except Exception as error:  # The engines' errors share no other base.
            raise InferenceError(
                f"{self.model} failed on {signature.height}×{signature.width} face crops: {error}"
            ) from None
        return np.concatenate(embeddings)[: len(crops)].astype(np.float32)
