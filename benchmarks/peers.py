"""The peer implementations: what a careful user would write without faceveil. This module does not import it."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
REFERENCE_LANDMARKS = np.array(
    [(38.2946, 51.6963), (73.5318, 51.5014), (56.0252, 71.7366), (41.5493, 92.3655), (70.7299, 92.2041)]
)


def l2_normalize(embeddings: np.ndarray) -> np.ndarray:
    """Return `embeddings` (N, D) with each row scaled to unit length."""
    return embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)


def align_photos(files: Sequence[Path], min_face_size: int = 60, batch_size: int = 32) -> np.ndarray:
    """Return the aligned crops (N, 112, 112, 3) of the photos in which MTCNN detects a face."""
    import cv2
    from facenet_pytorch import MTCNN
    from PIL import Image

    detector, crops = MTCNN(min_face_size=min_face_size), []
    for start in range(0, len(files), batch_size):
        photos = [Image.open(file).convert("RGB") for file in files[start : start + batch_size]]
        for photo, points in zip(photos, _detect_landmarks(detector, photos), strict=True):
            if points is not None:
                matrix = cv2.estimateAffinePartial2D(points.astype(np.float32), REFERENCE_LANDMARKS, method=cv2.LMEDS)[
                    0
                ]
                crops.append(cv2.warpAffine(np.asarray(photo), matrix, (112, 112)))
    return np.array(crops)


def _detect_landmarks(detector: Any, photos: list[Any]) -> list[Any]:
    """Return the landmarks of each photo's first face, or None for a photo without a face.

    `MTCNN.detect` fails on a batch whose photos have different numbers of faces, so this calls its
    implementation.
    """
    import torch
    from facenet_pytorch.models.utils import detect_face as module

    networks = (detector.pnet, detector.rnet, detector.onet)
    with torch.no_grad():
        try:
            detections = module.detect_face(
                photos, detector.min_face_size, *networks, detector.thresholds, detector.factor, "cpu"
            )
        except ValueError:
            return [_detect_landmarks(detector, [photo])[0] for photo in photos]
    return [points[0] if len(points) else None for points in detections[1]]


def embed_crops(model: Path, crops: np.ndarray, batch_size: int = 8) -> np.ndarray:
    """Return the embeddings (N, D) of `crops` (N, 112, 112, 3) under the ONNX file `model`."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    session = onnxruntime.InferenceSession(model, options)
    batches = (
        crops[start : start + batch_size].transpose(0, 3, 1, 2).astype(np.float32)
        for start in range(0, len(crops), batch_size)
    )
    return np.concatenate(
        [
            session.run(None, {session.get_inputs()[0].name: (batch_inputs - 127.5) / 127.5})[0]
            for batch_inputs in batches
        ]
    )


def train_angular_head(
    embeddings: np.ndarray, subject_indices: np.ndarray, is_female: np.ndarray, epochs: int
) -> Iterator[Any]:
    """Train Rezgui et al.'s head, and yield it every ten epochs as a function of embeddings (N, 512)."""
    import torch
    from torch.nn.functional import cross_entropy, normalize

    inputs, targets, is_female_subject = (
        torch.from_numpy(l2_normalize(embeddings)),
        torch.from_numpy(subject_indices),
        torch.zeros(subject_indices.max() + 1, dtype=torch.bool),
    )
    is_female_subject[subject_indices[is_female]] = True
    head = torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.LeakyReLU(0.2), torch.nn.Linear(512, 512))
    class_weights = torch.nn.Parameter(0.01 * torch.randn(len(is_female_subject), 512))
    optimiser, rng = torch.optim.Adam([*head.parameters(), class_weights], 0.01), np.random.default_rng(0)

    def compute_mean_angle(features: Any, mean: Any) -> Any:
        return torch.arccos((features @ normalize(mean, dim=0)).clamp(-0.999999, 0.999999)).mean()

    for epoch in range(1, epochs + 1):
        for _ in range(-(-len(inputs) // 128)):
            rows = np.concatenate([rng.choice(np.flatnonzero(members), 64) for members in (is_female, ~is_female)])
            features, weights = normalize(head(inputs[rows])), normalize(class_weights)
            loss = cross_entropy(64 * features @ weights.T, targets[rows])
            loss = loss + 20 * compute_mean_angle(normalize(features[:64].mean(0), dim=0), features[64:].mean(0))
            loss = (
                loss
                + compute_mean_angle(features[:64], weights[~is_female_subject].mean(0))
                + compute_mean_angle(features[64:], weights[is_female_subject].mean(0))
            )
            optimiser.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(head.parameters(), 5)
            optimiser.step()
        if epoch % 10 == 0:
            yield lambda rows: head(torch.from_numpy(l2_normalize(rows))).detach().numpy()


def run_classifiers(embeddings: np.ndarray, subject_indices: np.ndarray, is_female: np.ndarray) -> list[float]:
    """Return the cross-validated balanced accuracy for gender of each of Rezgui et al.'s three classifiers."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import StratifiedGroupKFold, cross_val_score
    from sklearn.svm import SVC

    validation_options = {"groups": subject_indices, "cv": StratifiedGroupKFold(3), "scoring": "balanced_accuracy"}
    models = (LogisticRegression(), SVC(kernel="linear"), SVC())
    return [
        cross_val_score(model, l2_normalize(embeddings), is_female, **validation_options).mean() for model in models
    ]


def evaluate_all_pairs(embeddings: np.ndarray, subject_indices: np.ndarray) -> tuple[float, float]:
    """Return the EER, and the TMR at an FMR of 1e-5, over all pairs of `embeddings`."""
    from sklearn.metrics import roc_curve

    upper_triangle, embeddings = ~np.tri(len(embeddings), dtype=bool), l2_normalize(embeddings)
    fmr, tmr, _ = roc_curve(
        (subject_indices[:, None] == subject_indices)[upper_triangle], (embeddings @ embeddings.T)[upper_triangle]
    )
    return fmr[np.abs(fmr + tmr - 1).argmin()], tmr[fmr <= 1e-5].max()


def compare_pe_miu(first: np.ndarray, second: np.ndarray) -> float:
    """Return the cosine similarity of two PE-MIU templates after their blocks of 16 values are matched."""
    from scipy.optimize import linear_sum_assignment

    first_blocks, second_blocks = first.reshape(-1, 16), second.reshape(-1, 16)
    order = linear_sum_assignment(
        [[np.linalg.norm(first_block - second_block) for second_block in second_blocks] for first_block in first_blocks]
    )[1]
    return first @ second_blocks[order].ravel() / np.linalg.norm(first) / np.linalg.norm(second)


def eliminate_features(
    embeddings: np.ndarray, is_female: np.ndarray, step: int, max_eliminated_count: int, use_pca: bool
) -> np.ndarray:
    """Return `embeddings` without the features that a random forest ranks highest for gender, as in IVE."""
    from sklearn.decomposition import PCA
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.preprocessing import scale

    embeddings = PCA().fit_transform(scale(embeddings)) if use_pca else embeddings
    for _ in range(max_eliminated_count // step):
        importance = RandomForestClassifier(30, n_jobs=-1).fit(embeddings, is_female).feature_importances_
        embeddings = np.delete(embeddings, np.argsort(-importance)[:step], axis=1)
    return embeddings
