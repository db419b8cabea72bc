"""Generating synthetic subjects, and rendering their faces with random pose, expression and illumination."""

from dataclasses import dataclass

import cv2
import numpy as np

# The unit of length is half the interocular distance. Each trait has a mean, a between-subject standard deviation,
# and an offset that is added for female subjects and subtracted for male subjects.
TRAITS = {
    "face_width": (2.15, 0.13, -0.05),
    "jaw_width": (0.78, 0.07, -0.06),
    "chin": (3.55, 0.20, -0.08),
    "hairline": (1.75, 0.25, -0.08),
    "hair_length": (1.2, 1.1, 1.1),
    "parting": (0.0, 0.7, 0.0),
    "brow_height": (0.62, 0.08, 0.05),
    "brow_weight": (0.17, 0.035, -0.04),
    "brow_arch": (0.12, 0.07, 0.04),
    "brow_length": (0.55, 0.07, 0.0),
    "eye_width": (0.44, 0.04, 0.0),
    "eye_height": (0.20, 0.025, 0.015),
    "eye_slant": (0.0, 6.0, 0.0),
    "nose_length": (1.28, 0.11, -0.03),
    "nose_width": (0.46, 0.07, -0.04),
    "mouth_width": (0.80, 0.09, 0.0),
    "lip_height": (0.19, 0.035, 0.035),
    "lip_colour": (0.4, 0.2, 0.2),
    "beard": (-0.1, 0.3, -0.3),
    "cheeks": (0.15, 0.1, 0.04),
}
SKIN_TONES = np.array([(244, 208, 184), (120, 80, 58)])
# A second attribute: three bins of skin tone with about equal probability.
COMPLEXIONS, COMPLEXION_EDGES = ("light", "medium", "dark"), (0.31, 0.57)
HAIR_TONES = np.array([(22, 18, 16), (84, 52, 30), (150, 72, 34), (196, 160, 96), (160, 158, 156)])


@dataclass(frozen=True)
class SyntheticSubject:
    """The appearance parameters of one subject. `skin`, `hair` and `iris` are RGB colours from 0 to 255."""

    female: bool
    traits: dict[str, float]
    skin: np.ndarray
    hair: np.ndarray
    iris: np.ndarray
    moles: np.ndarray
    complexion: str


def generate_subject(rng: np.random.Generator) -> SyntheticSubject:
    """Return a subject whose gender, traits and colours are drawn from `rng`."""
    female = bool(rng.random() < 0.5)
    traits = {
        name: mean + std * float(np.clip(rng.normal(), -2.2, 2.2)) + (gender_offset if female else -gender_offset)
        for name, (mean, std, gender_offset) in TRAITS.items()
    }
    tone = rng.beta(1.3, 1.6)
    return SyntheticSubject(
        female,
        traits,
        skin=(1 - tone) * SKIN_TONES[0] + tone * SKIN_TONES[1] + rng.normal(0, 4, 3),
        hair=rng.dirichlet([0.6, 0.5, 0.2, 0.25, 0.15]) @ HAIR_TONES,
        iris=rng.uniform((30, 30, 20), (110, 120, 140)),
        moles=rng.uniform((-1.5, 0.5), (1.5, 2.4), (rng.integers(0, 4), 2)),
        complexion=COMPLEXIONS[np.searchsorted(COMPLEXION_EDGES, tone)],
    )


IMAGE_SIZE = 160
SUBPIXEL_BITS = 4
ELLIPSE_ANGLES = np.linspace(0, 2 * np.pi, 28, endpoint=False)
STROKE_POSITIONS = np.linspace(-1, 1, 11)
SIDES = (-1, 1)


class Canvas:
    """An image with a random head pose. Points are complex numbers: the eyes are at ±1, and the y axis points down."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.pixels = np.empty((IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8)
        self.pixels[:] = rng.uniform(60, 220) + rng.uniform(-35, 35, 3)
        self.size = rng.uniform(14.5, 18)
        self.roll = np.exp(1j * rng.normal(0, 0.11))
        self.turn = rng.normal(0, 0.13) + 1j * rng.normal(0, 0.07)
        self.origin = complex(*rng.normal((IMAGE_SIZE / 2, IMAGE_SIZE * 0.43), 3))

    def fill(
        self, points: np.ndarray, colour: np.ndarray, depth: float = 0, opacity: float = 1, blur: float = 0
    ) -> None:
        """Fill the polygon `points`. `depth` scales its parallax, and `blur` is a Gaussian std in face coordinates."""
        pixel_points = self.origin + self.size * self.roll * (points + depth * self.turn)
        outline = (pixel_points.view(float).reshape(-1, 2) * 2**SUBPIXEL_BITS).astype(np.int32)
        layer = self.pixels if opacity == 1 and not blur else np.zeros((IMAGE_SIZE, IMAGE_SIZE), np.uint8)
        paint = colour.clip(0, 255).tolist()
        cv2.fillPoly(layer, [outline], paint if layer.ndim == 3 else 255, cv2.LINE_AA, SUBPIXEL_BITS)
        if layer.ndim == 2:
            self._blend_mask(layer, paint, min(max(opacity, 0), 1), blur * self.size or 0.3)

    def _blend_mask(self, mask: np.ndarray, paint: list[float], opacity: float, blur_std: float) -> None:
        """Alpha-blend `paint` through the blurred `mask`, only within its bounding box for speed."""
        (left, top, width, height), margin = cv2.boundingRect(mask), int(3 * blur_std) + 2
        region = np.s_[max(0, top - margin) : top + height + margin, max(0, left - margin) : left + width + margin]
        alpha = cv2.GaussianBlur(mask[region], (0, 0), blur_std) * np.float32(opacity / 255)
        painted = cv2.merge([np.full_like(mask[region], round(channel)) for channel in paint])
        self.pixels[region] = cv2.blendLinear(painted, self.pixels[region], alpha, 1 - alpha)


def render_face(subject: SyntheticSubject, rng: np.random.Generator) -> np.ndarray:
    """Return a uint8 RGB image of `subject`, of shape (IMAGE_SIZE, IMAGE_SIZE, 3)."""
    canvas = Canvas(rng)
    _draw_head(canvas, subject, rng)
    _draw_eyes(canvas, subject, rng)
    _draw_nose_and_mouth(canvas, subject, rng)
    ramp = np.linspace(-1, 1, IMAGE_SIZE, dtype=np.float32)
    light = rng.uniform(0.8, 1.1) + rng.normal(0, 0.18) * ramp + rng.normal(0, 0.08) * ramp[:, None]
    lit = cv2.GaussianBlur(canvas.pixels, (0, 0), rng.uniform(0.5, 1.1)) * light[..., None]
    noise = rng.standard_normal((IMAGE_SIZE, IMAGE_SIZE, 1), np.float32) * 2.5
    return np.clip(lit * rng.normal(1, 0.025, 3).astype(np.float32) + noise, 0, 255).astype(np.uint8)


def _create_ellipse(x: float, y: float, width: float, height: float, degrees: float = 0) -> np.ndarray:
    return (
        x
        + 1j * y
        + (width * np.cos(ELLIPSE_ANGLES) + 1j * height * np.sin(ELLIPSE_ANGLES)) * np.exp(1j * np.radians(degrees))
    )


def _create_stroke(x: float, y: float, width: float, bend: float, above: float, below: float) -> np.ndarray:
    """Return the polygon of a curved stroke that tapers at both ends, for a brow or a lip."""
    bulge = 1 - STROKE_POSITIONS**2
    middle = x + width * STROKE_POSITIONS + 1j * (y + bend * bulge)
    return np.r_[middle - 1j * above * np.sqrt(bulge), (middle + 1j * below * np.sqrt(bulge))[::-1]]


def _draw_head(canvas: Canvas, subject: SyntheticSubject, rng: np.random.Generator) -> None:
    trait, skin, hair = subject.traits, subject.skin, subject.hair
    width, chin = trait["face_width"], trait["chin"]
    length = max(0.0, trait["hair_length"] + rng.normal(0, 0.3))
    canvas.fill(_create_ellipse(0, length / 2 - 1, width + 0.25 + 0.12 * length, 2.1 + length * 0.6), hair, -0.3)
    canvas.fill(_create_ellipse(0, 6.4, 4.2, 2.2), rng.uniform(20, 230, 3))
    canvas.fill(_create_ellipse(0, 3.5, 1.3, 1.5), skin * 0.72)
    for side in SIDES:
        canvas.fill(_create_ellipse(side * width, 0.55, 0.3, 0.65), skin * 0.82, -0.4)
    sines = np.sin(ELLIPSE_ANGLES)
    taper = 1 + (trait["jaw_width"] - 0.85) * 1.8 * np.clip(sines, 0, 1)
    face = width * np.cos(ELLIPSE_ANGLES) * taper + 1j * (0.3 + sines * np.where(sines > 0, chin - 0.3, 2.9))
    canvas.fill(face, skin * 0.8)
    canvas.fill(0.3j + (face - 0.3j) * 0.8, skin, 0.5, blur=0.25)
    canvas.fill(
        _create_ellipse(0, chin - 1.1, width * 0.66, 1.05), hair * 0.7, 0.5, trait["beard"] + rng.normal(0, 0.04), 0.15
    )
    for side in SIDES:
        canvas.fill(
            _create_ellipse(side * 1.25, 1.25, 0.5, 0.4), skin * (1, 0.65, 0.65), 0.7, trait["cheeks"] * 2, 0.22
        )
    for x, y in subject.moles:
        canvas.fill(_create_ellipse(x, y, 0.075, 0.075), skin * 0.45, 0.8)
    fringe = STROKE_POSITIONS * width * 1.04
    drop = np.abs(fringe - trait["parting"]) / (width + np.sign(trait["parting"] - fringe) * trait["parting"])
    edge = fringe + 1j * (-trait["hairline"] + rng.normal(0, 0.06) + (trait["hairline"] - 0.3) * drop**3)
    crown = (width * 1.08 * np.cos(ELLIPSE_ANGLES) - 1j * (0.4 + 2.6 * sines))[: len(ELLIPSE_ANGLES) // 2 + 1]
    canvas.fill(np.r_[edge, crown], hair)


def _draw_eyes(canvas: Canvas, subject: SyntheticSubject, rng: np.random.Generator) -> None:
    trait, skin = subject.traits, subject.skin
    width, height = trait["eye_width"], trait["eye_height"] * rng.uniform(0.82, 1.12)
    gaze, lift = rng.normal(0, 0.04), trait["brow_height"] + rng.normal(0, 0.03)
    for side in SIDES:
        slant = side * trait["eye_slant"]
        canvas.fill(_create_ellipse(side * 0.95, -0.1, 0.68, 0.42), skin * 0.6, 0.8, 0.7, 0.16)
        canvas.fill(_create_ellipse(side, -0.04, width + 0.04, height + 0.04, slant), skin * 0.2, 0.8)
        canvas.fill(_create_ellipse(side, 0.01, width, height * 0.9, slant), np.array((222, 216, 210)), 0.8)
        canvas.fill(_create_ellipse(side + gaze, 0, 0.21, height), subject.iris, 0.8)
        canvas.fill(_create_ellipse(side + gaze, 0, 0.09, 0.09), np.full(3, 12), 0.8)
        weight = trait["brow_weight"] / 2 + 0.02
        brow = _create_stroke(
            side * 1.03, 0.08 - lift, trait["brow_length"] + 0.08, -trait["brow_arch"], weight, weight
        )
        canvas.fill(brow, subject.hair * 0.55, 0.9)


def _draw_nose_and_mouth(canvas: Canvas, subject: SyntheticSubject, rng: np.random.Generator) -> None:
    trait, skin = subject.traits, subject.skin
    tip, width = trait["nose_length"], trait["nose_width"]
    for side in SIDES:
        canvas.fill(
            _create_ellipse(side * width * 0.8, tip * 0.62, 0.11, tip * 0.5, -side * 9), skin * 0.65, 1.1, 0.6, 0.1
        )
    canvas.fill(_create_ellipse(0, tip + 0.12, width + 0.06, 0.2), skin * 0.55, 1.2, 0.8, 0.08)
    canvas.fill(_create_ellipse(0, tip - 0.14, width * 0.55, 0.24), skin * 1.08, 1.6, 0.9, 0.07)
    for side in SIDES:
        canvas.fill(_create_ellipse(side * width * 0.55, tip + 0.1, 0.12, 0.07), skin * 0.25, 1.3)
    smile = rng.uniform(-0.03, 0.2)
    y, width, lip = (tip + trait["chin"]) * 0.46 - smile / 2, trait["mouth_width"] + smile / 2, trait["lip_height"]
    redness = np.clip(trait["lip_colour"] + rng.normal(0, 0.06), 0, 1)
    lips = (1 - redness) * skin * (0.8, 0.62, 0.6) + redness * np.array((165, 45, 60))
    canvas.fill(_create_ellipse(0, y + lip + smile + 0.2, width * 0.6, 0.12), skin * 0.6, 0.9, 0.5, 0.1)
    canvas.fill(_create_stroke(0, y, width, smile, lip * 0.85, lip * 1.2), lips, 1)
    canvas.fill(_create_stroke(0, y, width, smile, 0.035, 0.035), lips * 0.3, 1)
