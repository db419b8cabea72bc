"""Privacy gain, identity loss and their difference, the PIC (as in Rezgui et al. 2024)."""

from faceveil.metrics.results import PicScores

# Below these unprotected error rates, a ratio to them is dominated by noise.
MIN_ATTACKER_ERROR = 0.01
MIN_EER = 0.001


def compute_tradeoff(leakage: float, eer: float | None, leakage_before: float, eer_before: float | None) -> PicScores:
    """Return the privacy gain, the identity loss and the PIC.

    Args:
        leakage: The attacker's balanced accuracy after protection.
        eer: The EER after protection.
        leakage_before: The attacker's balanced accuracy before protection.
        eer_before: The EER before protection.
    """
    gain = _compute_privacy_gain(leakage, leakage_before) if 1 - leakage_before >= MIN_ATTACKER_ERROR else None
    loss = _compute_identity_loss(eer, eer_before) if eer is not None and eer_before and eer_before >= MIN_EER else None
    return PicScores(pg=gain, il=loss, pic=None if gain is None or loss is None else gain - loss)


def compute_floored_pic(leakage: float, eer: float, leakage_before: float, eer_before: float) -> float:
    """Return the PIC of `compute_tradeoff` with floored denominators, so that it is defined for model selection."""
    return _compute_privacy_gain(leakage, leakage_before) - _compute_identity_loss(eer, eer_before)


def _compute_privacy_gain(leakage: float, before: float) -> float:
    return (before - leakage) / max(1 - before, MIN_ATTACKER_ERROR)


def _compute_identity_loss(eer: float, before: float) -> float:
    return (eer - before) / max(before, MIN_EER)
