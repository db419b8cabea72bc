"""Synthetic templates with a controlled dependence on gender and other attributes."""

from dataclasses import replace

import numpy as np

from faceveil import Templates


def generate_population(
    female_count, male_count, photos=3, width=64, noise=0.7, seed=0, mean=0, spread=1, subgroup=0, length=1
):
    """Return Gaussian templates with identities and genders.

    Args:
        female_count: The number of female subjects.
        male_count: The number of male subjects.
        photos: The number of samples per subject.
        width: The template dimension.
        noise: The within-subject standard deviation. The between-subject one is 1.
        seed: The seed of the subjects and samples.
        mean: Half the distance between the two gender means.
        spread: The factor that scales each gender along a separate subspace.
        subgroup: The fraction of female subjects that form a separate cluster.
        length: The ratio of female to male vector norms.
    """
    rng = np.random.default_rng(seed)
    female_mask = np.arange(female_count + male_count) < female_count
    subject_means = rng.standard_normal((len(female_mask), 1, width))
    values = subject_means + noise * rng.standard_normal((len(female_mask), photos, width))
    values[female_mask, :, 0] += mean
    values[~female_mask, :, 0] -= mean
    values[female_mask, :, 1 : width // 4] *= spread
    values[~female_mask, :, width // 4 : width // 2 - 1] *= spread
    values[: int(subgroup * female_count), :, -8:] += 3
    if length != 1:
        values /= np.linalg.norm(values, axis=2, keepdims=True)
        values *= np.where(female_mask, length, 1)[:, None, None] * rng.lognormal(
            0, 0.05, (len(female_mask), photos, 1)
        )
    # The rotation is independent of `seed`, so that all populations simulate the same backbone.
    rotation = np.linalg.qr(np.random.default_rng(99).standard_normal((width, width)))[0]
    identity = np.repeat([f"p{seed}_{subject_index:04}" for subject_index in range(len(female_mask))], photos)
    gender = np.repeat(np.where(female_mask, "female", "male"), photos)
    path = np.array([f"{name}/{row}.jpg" for row, name in enumerate(identity)])
    return Templates(values.reshape(-1, width) @ rotation, path, identity, gender)


def is_female(templates):
    """Return the mask of the rows whose gender is female."""
    return templates.gender == "female"


def apply_spectrum(templates, weakest=0.02, seed=98):
    """Scale 40 % of the components by `weakest`, and rotate them. Each `seed` simulates a different backbone."""
    rotation = np.linalg.qr(np.random.default_rng(seed).standard_normal((templates.width,) * 2))[0]
    scales = np.where(np.arange(templates.width) < templates.width * 0.6, 1, weakest)
    return replace(templates, embeddings=(templates.embeddings * scales) @ rotation)


def add_attribute(templates, name="origin", count=4, shift=0, stretch=1):
    """Add an attribute with `count` classes. The first class differs in mean by `shift` and in scale by `stretch`."""
    codes, values = templates.person % count, templates.embeddings.copy()
    values[codes == 0, 0] += shift
    values[codes == 0, 1:9] *= stretch
    values[codes == 0, 9:17] /= stretch
    return replace(templates, embeddings=values, **{name: np.array(list("abcdefgh"))[codes]})
