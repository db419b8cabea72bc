"""Parse gender labels, and resolve them to one gender for each subject."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from faceveil.core.errors import FaceveilError, format_truncated_list, log
from faceveil.io.cells import MISSING_VALUES

FEMALE, MALE, UNKNOWN_GENDER = "female", "male", ""
GENDERS = (FEMALE, MALE)
GENDER_BY_WORD = dict.fromkeys(("f", "female", "woman", "w"), FEMALE) | dict.fromkeys(("m", "male", "man"), MALE)
# If each sample has its own label, this fraction of a subject's labels must agree.
MIN_AGREEMENT_FRACTION = 0.75


def parse_gender_codes(text: str | None) -> dict[str, str]:
    """Return the gender of each code in `text`, such as `0=male,1=female`. The result is empty for None."""
    entries = (entry.partition("=") for entry in text.split(",")) if text else ()
    gender_by_code = {
        _normalize_value(code): GENDER_BY_WORD.get(_normalize_value(word), UNKNOWN_GENDER) for code, _, word in entries
    }
    if text and set(gender_by_code.values()) != set(GENDERS):
        raise FaceveilError(f"The gender codes '{text}' must name both genders, such as 0=male,1=female.")
    return gender_by_code


def resolve_subject_genders(
    subjects: Sequence[str], values: Sequence[str], gender_by_code: Mapping[str, str]
) -> tuple[dict[str, str], list[str]]:
    """Resolve the gender values of label rows to one gender for each subject.

    Args:
        subjects: The subject of each row.
        values: The gender value of each row, as written.
        gender_by_code: The result of `parse_gender_codes`.

    Returns:
        The gender of each subject whose rows agree, and the sorted subjects whose rows conflict.
    """
    genders_by_subject = defaultdict(set)
    for subject, gender in zip(subjects, _parse_genders(values, gender_by_code), strict=True):
        if gender:
            genders_by_subject[subject].add(gender)
    spellings = Counter(map(_normalize_value, set(subjects)))
    if similar_subjects := sorted(subject for subject in set(subjects) if spellings[_normalize_value(subject)] > 1):
        log.warning(
            "These identities have almost the same spelling, and are treated as different subjects: "
            f"{format_truncated_list(similar_subjects)}."
        )
    conflicts = sorted(subject for subject, genders in genders_by_subject.items() if len(genders) > 1)
    if conflicts:
        log.warning(
            f"{len(conflicts):,} subjects are listed under more than one gender, and are excluded from training "
            f"and from every metric by gender: {format_truncated_list(conflicts)}."
        )
    return {subject: min(genders) for subject, genders in genders_by_subject.items() if len(genders) == 1}, conflicts


def resolve_genders_by_majority(subjects: Sequence[str], female_flags: Sequence[bool]) -> dict[str, str]:
    """Return the gender of each subject on which at least MIN_AGREEMENT_FRACTION of the samples agree."""
    sample_counts, vote_counts = Counter(subjects), Counter(zip(subjects, map(bool, female_flags), strict=True))
    return {
        subject: FEMALE if is_female else MALE
        for (subject, is_female), count in vote_counts.items()
        if count >= MIN_AGREEMENT_FRACTION * sample_counts[subject]
    }


def _parse_genders(values: Sequence[str], gender_by_code: Mapping[str, str]) -> list[str]:
    """Return the gender class of each value. Raise FaceveilError for numeric codes without a stated coding."""
    counts = Counter(values)
    gender_by_value = {
        value: (GENDER_BY_WORD | dict(gender_by_code)).get(_normalize_value(value), UNKNOWN_GENDER) for value in counts
    }
    other_values = sorted(
        value for value in counts if value.strip().lower() not in MISSING_VALUES and not gender_by_value[value]
    )
    if not any(gender_by_value.values()) and any(
        re.fullmatch(r"-?\d|true|false", _normalize_value(value)) for value in other_values
    ):
        raise FaceveilError(
            f"Gender is given as the codes {format_truncated_list(other_values)}, whose meaning differs "
            "between datasets. State the coding, such as `--gender-codes 0=male,1=female`, "
            "or `gender_codes` in params.yaml."
        )
    spellings: dict[str, str] = {}
    for value in sorted(other_values, key=counts.__getitem__, reverse=True):
        gender_by_value[value] = spellings.setdefault(
            re.sub(r"(?<=\w)[\s_-]+", "", _normalize_value(value)), _normalize_value(value)
        )
    if other_values:
        descriptions = [f"{value!r} ({counts[value]:,})" for value in other_values]
        log.warning(
            f"These gender values are neither female nor male: {format_truncated_list(descriptions)}. "
            "Each is a separate class, or is excluded if it has too few subjects."
        )
    return [gender_by_value[value] for value in values]


def _normalize_value(value: str) -> str:
    return re.sub(r"(?<=\d)[.,]0+$", "", unicodedata.normalize("NFKC", value).strip().lower().rstrip("."))
