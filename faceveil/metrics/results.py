"""Recognition accuracy, as an audit reports it and a head's record stores it. Every rate is a fraction."""

from enum import StrEnum

from pydantic import ConfigDict, Field

from faceveil.core.records import Interval, Record


class PairProtocolResult(Record):
    """Verification results on the pairs of a protocol. `deviation` is the std of the accuracy over folds."""

    source: str
    pairs: int
    undetected_pairs: int
    accuracy: float
    deviation: float
    eer: float | None
    tar_at_far: dict[str, float | None]


class PicScores(Record):
    """Privacy gain, identity loss and their difference. Each is None where it is undefined or unstable."""

    pg: float | None
    il: float | None
    pic: float | None


COSINE_SIMILARITY = "cosine similarity"


class PairSource(StrEnum):
    """The pairs on which accuracy was measured. They never include a head's training pairs."""

    STORE = "store"
    """All audited subjects."""
    HELD_OUT_SUBJECTS = "held-out subjects"
    """The audited subjects that are not in the head's training set."""
    HEAD_RECORD = "head record"
    """The pairs that were held out when the head was fitted."""
    NONE = "none"
    """The audited pairs are training pairs, and the head records no accuracy."""


class DetPoint(Record):
    """One point of a DET curve."""

    fmr: float
    fnmr: float


class Histogram(Record):
    """The fractions of mated (`genuine`) and non-mated (`impostor`) scores in equal bins from −1 to 1."""

    genuine: list[float]
    impostor: list[float]


class VerificationRates(Record):
    """Pair counts and error rates. The rates are None without both mated and non-mated pairs."""

    genuine_pairs: int
    impostor_pairs: int
    eer: float | None = None
    eer_interval: Interval | None = None
    threshold: float | None = None
    d_prime: float | None = None
    tar_at_far: dict[str, float | None]
    threshold_at_far: dict[str, float] = {}
    det: list[DetPoint] = []
    histogram: Histogram | None = None


class Verification(VerificationRates):
    """The verification rates of a whole store, and the pairs that they were measured on."""

    sampled: bool
    copies: int
    """The number of templates that were excluded as duplicates of another sample of their subject."""
    score_name: str = COSINE_SIMILARITY
    """The score to which every threshold applies."""
    source: PairSource = PairSource.STORE
    """The pairs of these rates, and of the fairness and identification results beside them."""
    subject_count: int | None = None
    """The subjects of those pairs. None in the record of an older head, whose pair counts are 0 too."""


class GroupRates(VerificationRates):
    """The verification rates of one demographic group, on the pairs within that group."""

    photos: int
    people: int
    fmr: float | None = None
    """This and `fnmr` are at the shared threshold."""
    fmr_interval: Interval | None = None
    fnmr: float | None = None
    fnmr_interval: Interval | None = None


class Differentials(Record):
    """Fairness discrepancy rate, inequity rate and Gini aggregation rate (Howard et al. 2022)."""

    fdr: float | None = None
    ir: float | None = None
    garbe: float | None = None


class Breakdown(Differentials):
    """The rates of each class of one attribute, and their differentials."""

    classes: dict[str, GroupRates]


class GenderBreakdown(Differentials):
    """The rates of each gender, stored under the name of its class, and their differentials."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, GroupRates] = Field(init=False)

    @property
    def classes(self) -> dict[str, GroupRates]:
        return self.__pydantic_extra__


class Fairness(GenderBreakdown):
    """Error rates at one shared threshold, overall and by class."""

    shared_fmr: float | None
    shared_threshold: float | None
    threshold_from_head: bool = False
    """Whether the threshold is the one in the head's record. Otherwise it was set on the audited pairs."""
    fnmr: float | None
    """The FNMR of all subjects, at the shared threshold."""
    fnmr_interval: Interval | None = None
    fmr: float | None = None
    """Measured at the shared threshold. It can differ from `shared_fmr` if the threshold is the head's."""
    by_group: dict[str, GenderBreakdown]
    by_attribute: dict[str, Breakdown]
    """For every audited attribute but gender."""


class SearchRates(Record):
    """Identification rates, with all subjects weighted equally."""

    people: int
    """The number of subjects with a mated probe."""
    rank_1: float
    rank_1_interval: Interval
    miss_rate: float | None
    """The FNIR: the fraction of mated probes whose subject is not both at rank 1 and at or above the threshold."""
    miss_interval: Interval | None
    false_alarm_rate: float | None
    """The FPIR: the fraction of non-mated probes that match a gallery entry at the threshold."""
    false_alarm_interval: Interval | None


class GalleryThreshold(Record):
    """The identification threshold for a gallery size and a target FPIR."""

    gallery_size: int
    false_alarm_rate: float
    threshold: float | None
    """None if there are too few non-mated pairs to estimate it."""
    false_alarm_interval: Interval | None = None
    """The 95 % interval of the FPIR at `threshold`, for other subjects of the same population."""


class Identification(SearchRates):
    """Identification rates and thresholds, overall and by class."""

    gallery_size: int
    threshold: float | None
    target_false_alarm_rate: float | None = None
    """The FPIR for which `threshold` was set. It differs from that of `for_gallery` only in a head's record."""
    false_alarms_at_verification_threshold: float | None
    """The FPIR of a search at `fairness.shared_threshold`."""
    for_gallery: GalleryThreshold
    by_attribute: dict[str, dict[str, SearchRates]]


class Accuracy(Record):
    """The accuracy fields of an audit."""

    verification: Verification
    fairness: Fairness
    identification: Identification | None


class HeldOutAccuracy(Record):
    """Accuracy after and before protection, on the same held-out pairs."""

    protected: Accuracy
    unprotected: Accuracy
