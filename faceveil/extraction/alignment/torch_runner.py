"""Evaluating MTCNN's networks through torch, in batches that suit a GPU."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import groupby

import numpy as np
import onnx
import torch

from faceveil.extraction.alignment.mtcnn import PATCH_SIDES, STRIDE, WINDOW_SIZE, PyramidLevel
from faceveil.extraction.alignment.mtcnn_networks import LOGIT_COLUMN, convert_network
from faceveil.io.torch_graph import TorchGraph

# The pixel count of one network input. Each is padded to it, because cuDNN selects its algorithm by the input's shape:
# a new shape takes milliseconds, and would make an output depend on the other photos.
BATCH_PIXEL_COUNT = 1 << 20
# Pyramid levels are padded to a multiple of this side, so that photos of different sizes share a batch.
LEVEL_SIDE_MULTIPLE = 32


class TorchRunner:
    """A `NetworkRunner` of H×W×3 uint8 RGB photos on the torch device `device`.

    It stores the integral image of each photo, from which windows of any size are resized in one batch.
    """

    def __init__(self, photos: Sequence[np.ndarray], device: str) -> None:
        self._device = device
        self.photo_sizes = np.array([photo.shape[1::-1] for photo in photos])
        ends = np.cumsum((self.photo_sizes + 1).prod(axis=1))
        self._starts = np.concatenate([[0], ends[:-1]])
        # float32 cannot represent the sum of more than 65,793 white pixels exactly.
        self._integrals = torch.zeros((ends[-1], 3), dtype=torch.float64, device=device)
        for (height, width, _), group in groupby(range(len(photos)), lambda index: photos[index].shape):
            indices = list(group)
            pixels = self._copy_to_device(np.stack([photos[index] for index in indices]))
            integrals = self._integrals[self._starts[indices[0]] : ends[indices[-1]]]
            integrals = integrals.view(len(indices), height + 1, width + 1, 3)
            integrals[:, 1:, 1:] = pixels
            integrals.cumsum_(1).cumsum_(2)

    def scan_levels(self, levels: Sequence[PyramidLevel], min_logit: float) -> tuple[np.ndarray, np.ndarray]:
        photo_indices, _, *sides = map(np.array, zip(*levels, strict=True))
        sizes = np.stack(sides, axis=1)
        padded_sizes = sizes + -sizes % LEVEL_SIDE_MULTIPLE
        windows = np.hstack([np.zeros_like(sizes), self.photo_sizes[photo_indices] * padded_sizes / sizes])
        indices_by_size = defaultdict(list)
        for level_index, size in enumerate(padded_sizes.tolist()):
            indices_by_size[tuple(size)].append(level_index)
        position_batches, output_batches = [], []
        for (width, height), indices in indices_by_size.items():
            for level_indices, row_count in _split_into_batches(np.array(indices), width * height):
                pixels = self.resize_windows(photo_indices[level_indices], windows[level_indices], width, height)
                outputs = _load_network("pnet", self._device).run(pixels)[:row_count]
                positions = (outputs[..., LOGIT_COLUMN] >= min_logit).nonzero()
                output_batches.append(outputs[positions.unbind(1)].cpu().numpy())
                position_batches.append(positions := positions.cpu().numpy())
                positions[:, 0] = level_indices[positions[:, 0]]
        positions, outputs = np.concatenate(position_batches), np.concatenate(output_batches)
        # pnet's pooling rounds up, so the last window may extend one pixel into the padding.
        is_inside = (STRIDE * positions[:, :0:-1] + WINDOW_SIZE <= sizes[positions[:, 0]] + 1).all(axis=1)
        order = np.argsort(positions[is_inside, 0], kind="stable")
        return positions[is_inside][order], outputs[is_inside][order]

    def run_patches(
        self, network_name: str, photo_indices: np.ndarray, windows: np.ndarray, rotation_count: int = 1
    ) -> np.ndarray:
        side, batches = PATCH_SIDES[network_name], []
        for rows, row_count in _split_into_batches(np.arange(len(windows)), side * side):
            patches = self.resize_windows(photo_indices[rows], windows[rows], side, side)
            outputs = [
                _load_network(network_name, self._device).run(patches.rot90(rotation, (1, 2)).contiguous())
                for rotation in range(rotation_count)
            ]
            batches.append(torch.stack(outputs, 1)[:row_count].flatten(0, 1))
        return torch.cat(batches).cpu().numpy()

    def resize_windows(self, photo_indices: np.ndarray, windows: np.ndarray, width: int, height: int) -> torch.Tensor:
        """Return N×`height`×`width`×3 float32 area averages of the N×4 `windows` (left, top, right, bottom)."""
        photo_sizes = self.photo_sizes[photo_indices]
        edges, fractions = [], []
        for axis, side in enumerate((width, height)):
            limits = photo_sizes[:, axis, None]
            coordinates = np.linspace(windows[:, axis], windows[:, axis + 2], side + 1, axis=1).clip(0, limits)
            edges.append(np.minimum(coordinates.astype(int), limits - 1))
            fractions.append(self._copy_to_device(coordinates - edges[-1]))
        row_lengths = photo_sizes[:, :1] + 1
        row_starts = self._starts[photo_indices, None] + edges[1] * row_lengths
        top_left = self._copy_to_device(row_starts)[:, :, None] + self._copy_to_device(edges[0])[:, None]
        # Bilinear interpolation of an integral image is exact.
        top, bottom = (
            self._integrals[left].lerp_(self._integrals[left + 1], fractions[0][:, None, :, None])
            for left in (top_left, top_left + self._copy_to_device(row_lengths)[:, None])
        )
        sums = top.lerp_(bottom, fractions[1][:, :, None, None]).diff(dim=1).diff(dim=2)
        pixel_areas = (windows[:, 2:] - windows[:, :2]).prod(axis=1) / (width * height)
        return (sums / self._copy_to_device(pixel_areas)[:, None, None, None]).float()

    def _copy_to_device(self, values: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(np.ascontiguousarray(values)).to(self._device)


def _split_into_batches(indices: np.ndarray, pixel_count: int) -> Iterator[tuple[np.ndarray, int]]:
    """Yield batches of the `indices` of images of `pixel_count` pixels, padded by repetition, and their row counts."""
    batch_size = max(1, BATCH_PIXEL_COUNT // pixel_count)
    for start in range(0, len(indices), batch_size):
        batch = indices[start : start + batch_size]
        yield np.pad(batch, (0, batch_size - len(batch)), "edge"), len(batch)


@lru_cache
def _load_network(name: str, device: str) -> TorchGraph:
    return TorchGraph(onnx.load(convert_network(name)), device)
