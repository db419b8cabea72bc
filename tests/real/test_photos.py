"""Tight crops and rotated photos of real faces. The detector's constants were chosen on other photos than these."""

import numpy as np
import pytest
from PIL import Image

import faceveil
from faceveil.core.arrays import l2_normalize
from faceveil.extraction.alignment.face_selection import select_face
from tests.real.conftest import LFW, get_backbone_path

PHOTO_COUNT, STEP = 500, 26
# Two crops of one photo reach this cosine similarity, and two photos of one subject seldom do.
SAME_PHOTO_SIMILARITY = 0.9


@pytest.fixture(scope="module")
def photos():
    return [np.asarray(Image.open(file)) for file in sorted(LFW.glob("images/*/*.jpg"))[::STEP][:PHOTO_COUNT]]


@pytest.fixture(scope="module")
def embed(tmp_path_factory, private_cache):
    def embed_photos(photos):
        """Return unit-length templates, with a row of NaN for a photo that gives none."""
        (subject_directory := tmp_path_factory.mktemp("photos") / "person").mkdir()
        for index, photo in enumerate(photos):
            Image.fromarray(photo).save(subject_directory / f"{index}.bmp")
        templates = faceveil.embed(subject_directory.parent, get_backbone_path("mobilefacenet"))
        rows = np.full((len(photos), templates.width), np.nan)
        rows[[int(path.removeprefix("person/").removesuffix(".bmp")) for path in templates.path]] = templates.embeddings
        return l2_normalize(rows)

    return embed_photos


@pytest.fixture(scope="module")
def original_templates(embed, photos):
    return embed(photos)


def test_tight_crop_matches_template_of_whole_photo(embed, photos, original_templates):
    boxes = [select_face(photo).box.clip(0).astype(int) for photo in photos]
    crops = [photo[top:bottom, left:right] for photo, (left, top, right, bottom) in zip(photos, boxes, strict=True)]
    cosines = np.nan_to_num((embed(crops) * original_templates).sum(axis=1))
    print(f"median cosine {np.median(cosines):.3f}, no template {np.mean(cosines == 0):.1%}")
    assert np.median(cosines) >= 0.9


@pytest.mark.parametrize("quarter_turn_count", [1, 2, 3])
def test_rotated_photo_matches_upright_template(embed, photos, original_templates, quarter_turn_count):
    cosines = (embed([np.rot90(photo, quarter_turn_count) for photo in photos]) * original_templates).sum(axis=1)
    match_rate, mismatch_rate = np.mean(cosines >= SAME_PHOTO_SIMILARITY), np.mean(cosines < SAME_PHOTO_SIMILARITY)
    print(f"right {match_rate:.1%}, wrong {mismatch_rate:.1%}, median cosine {np.nanmedian(cosines):.3f}")
    assert match_rate >= 0.95
    assert mismatch_rate <= 0.01
