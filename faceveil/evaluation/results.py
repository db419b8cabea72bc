"""The result types of an audit. Their fields are the JSON keys, and every rate is a fraction."""

from enum import StrEnum

from pydantic import computed_field

from faceveil.attacks.outcomes import AttackAccuracy
from faceveil.attacks.protocol import ThreatModel
from faceveil.core.attributes import GENDER
from faceveil.core.records import FORMAT_VERSION, BackboneRecord, Interval, Record, optional_field
from faceveil.methods.record import HeadRecord
from faceveil.metrics.results import Fairness, Identification, PairProtocolResult, PicScores, Verification


class Verdict(StrEnum):
    """The conclusion about one attribute's leakage."""

    LEAKS = "leaks"
    WEAK_LEAK = "weak leak"
    NO_LEAK_FOUND = "no leak found"
    INCONCLUSIVE = "inconclusive"


class InconclusiveReason(StrEnum):
    """A reason why the verdict cannot be "no leak found"; an entry of `Leakage.doubts`."""

    TOO_FEW_SUBJECTS = "too few people"
    NO_POWER = "too few people to exclude a leak"
    INVALID_EER = "the templates do not recognise their people"
    HEAD_NEEDED = "the head is needed"
    WEAK_LABELS = "the model's labels are weak"
    TRAINING_SUBJECTS_ONLY = "only fitted people"
    CONTROL_FAILED = "the positive control failed"
    CONTROL_UNAVAILABLE = "the positive control needs the unprotected templates"
    ROWS_NOT_PAIRED = "the protected rows may not correspond to the unprotected ones"
    MIXED_BACKBONES = "some templates come from another backbone"
    LABELS_CONTRADICT_RECORD = "the labels show none of the leakage in the head's record, so they may be wrong"
    LABELS_NOT_VERIFIED = "the store's own labels could not be verified"


class ExclusionReason(StrEnum):
    """A reason why rows are excluded from every metric."""

    NO_IDENTITY = "they have no identity"
    REPEATED_VECTOR = "one vector is repeated under many ids, as a placeholder is"
    OTHER_BACKBONE = "they come from another backbone than the rest, or differ in protection"
    SAMPLES_DO_NOT_MATCH = "the samples of their id do not match each other, so it is not one subject"


class Exclusion(Record):
    """Templates that no metric includes."""

    reason: ExclusionReason
    templates: int
    people: int
    """The number of distinct ids among them."""
    rows: list[int]
    """The first 1,000 row numbers, counted from 1 without the header."""


class ThreatModelAccuracy(Record):
    """The strongest attacker of one threat model. All fields are None if the threat model was not evaluated."""

    strongest: float | None = None
    interval: Interval | None = None
    attacker: str | None = None


class CohortAccuracy(AttackAccuracy):
    """The attack accuracy on the held-out or the training subjects, with the subject count of each class."""

    people: dict[str, int]


class LearningCurvePoint(AttackAccuracy):
    """The attack accuracy for one number of subjects in the attacker's training set."""

    attacker_people: int


class AveragedTemplateAccuracy(AttackAccuracy):
    """The attack accuracy on the mean of several templates of each subject."""

    templates: int
    people: int


class MultiTemplateAccuracy(AttackAccuracy):
    """The attack accuracy when the attacker groups the stored templates by score, and combines each group."""

    people: int
    """The number of attacked subjects who have several templates."""
    templates: int
    """The number of attacked templates that were combined with at least one other."""
    single_template: float
    """The balanced accuracy on the same templates without the rest of their groups."""


class ExtrapolationPoint(Record):
    """The extrapolated leakage for one number of subjects in the attacker's training set."""

    attacker_people: int
    projected: float
    interval: Interval


class Leakage(AttackAccuracy):
    """The leakage of one attribute. Every accuracy is a balanced accuracy."""

    classes: list[str]
    chance: float
    left_out: dict[str, int]
    """The subject count of each class that is too small to be audited."""
    labeller_accuracy: float | None
    """If the subjects are model-labelled, the labelling model's balanced accuracy on the auxiliary data.

    Every accuracy of this record is then an estimate against true labels, and is at most this value.
    """
    unlabelled_people: int = 0
    """The number of subjects who are excluded because their label is missing or contradictory."""
    control_accuracy: float | None = None
    """The positive control: the balanced accuracy for gender, or else for this attribute, before protection."""
    label_reliability: float = 1.0
    """The share of the margin over `chance` that is assumed to survive label errors. The gate divides by it."""
    skipped_threats: list[ThreatModel] = []
    """The threat models that the audit could not evaluate in full."""
    verdict: Verdict
    doubts: list[InconclusiveReason]
    worst: float
    """The maximum of `strongest`, `multi_template`, `projected` and `recorded`. It decides the verdict and gate."""
    worst_interval: Interval
    by_threat: dict[ThreatModel, ThreatModelAccuracy]
    new: CohortAccuracy | None
    """The accuracy on held-out subjects."""
    fitted: CohortAccuracy | None
    """The accuracy on the head's training subjects."""
    projected: float
    """The extrapolated leakage, from the classes' means and covariances. It is no upper bound."""
    projected_interval: Interval
    projected_curve: list[ExtrapolationPoint]
    recorded: float | None
    """The leakage in the head's record, if that is higher than `strongest`."""
    floor: float
    """The highest balanced accuracy with shuffled labels, which is the negative control."""
    paper: float | None
    """The mean balanced accuracy of Rezgui et al.'s three classifiers."""
    paper_classifiers: dict[str, float]
    paper_folds: list[dict[str, int]] = []
    """The sample and subject counts of each gender in each test fold of those classifiers."""
    attackers: dict[str, float]
    people: dict[str, int]
    people_needed: int
    """The number of subjects that the smallest class needs for the statistical power to exclude a leak."""
    attacker_people: int
    attacked_templates: int
    sampled: bool
    by_training_size: list[LearningCurvePoint]
    averaged: list[AveragedTemplateAccuracy]
    multi_template: MultiTemplateAccuracy | None = None
    """None if too few subjects have several templates in the store."""
    other_datasets: dict[str, LearningCurvePoint]
    from_auxiliary_data: bool = False
    """True if a deployed store has no labels, so that the protected auxiliary data was attacked instead."""


class AcceptanceRate(Record):
    """The share of reconstructions that the unprotected comparator accepts as their subject."""

    accepted: float
    """Against the unprotected template of the same sample."""
    interval: Interval
    accepted_by_other_sample: float | None
    """Against another sample of the subject, as in another system. None if no tested subject has one."""


class Irreversibility(Record):
    """The success of reconstructing unprotected templates from protected ones (ISO/IEC 24745)."""

    with_key: AcceptanceRate
    without_key: AcceptanceRate | None
    """None if the head has no key."""
    control: float
    """The positive control: `accepted` for the same attack on templates that are only rotated, with the key."""
    fmr: float
    """The FMR of `threshold`, which is also the acceptance rate of another subject's template."""
    threshold: float
    people: int
    attacker_people: int


class Linkage(Record):
    """The result of one linkage function on two stores of the same subjects."""

    d_sys: float
    """Gomez-Barrero et al.'s global linkability, from 0 for unlinkable to 1 for fully linkable stores."""
    linked: float
    """The share of subjects whose highest score in the other store is their own template."""


class Unlinkability(Record):
    """The linkability of two stores that hold different samples of the same subjects under two keys."""

    d_sys: float
    """The higher D_sys of `direct` and `structure`."""
    direct: Linkage
    """The cosine similarity across the two keys."""
    structure: Linkage
    """The cosine similarity after the stores are aligned by the scores within each, which needs neither key."""
    same_key: Linkage
    """The positive control: both stores under one key."""
    floor: float
    """The negative control: the D_sys that sampling noise alone gives."""
    people: int


class DetectionFailures(Record):
    """The number of photos of one group that gave no template, in total and by cause."""

    photos: int
    failed: int
    causes: dict[str, int]


class Clusters(Record):
    """The agreement between gender and an unsupervised partition into two clusters."""

    in_first_cluster: dict[str, float]
    agreement: float


class SuspectPair(Record):
    """A mated pair with a low score or a non-mated pair with a high score, which suggests a label error."""

    score: float
    genders: list[str]
    identities: list[str] | None = optional_field()
    paths: list[str] | None = optional_field()


class Tradeoff(PicScores):
    """The privacy-accuracy trade-off for the strongest attacker, and in `paper` for Rezgui et al.'s classifiers."""

    paper: PicScores | None


class Timings(Record):
    """The milliseconds to protect one template, to compare two, and to embed one crop, on one core."""

    protect: float
    compare: float
    embed: float | None = None


class Audit(Record):
    """All metrics of one set of templates. If they are protected, `unprotected` is their baseline."""

    format_version: int = FORMAT_VERSION
    drawn: bool
    backbone: BackboneRecord | None
    method: str | None
    """The method that protected the audited templates, or None if they record no protection."""
    protection_unknown: bool = False
    """True if the file records neither a backbone nor a protection, and the audit had no head."""
    deployed: bool = False
    """True if the audited file is a store that `head` has protected. `unprotected` is then None."""
    templates: int
    people: int
    exclusions: list[Exclusion] = []
    attributes: dict[str, Leakage]
    not_examined: list[str]
    """Columns of the labels, and attributes that faces are known to reveal, which this audit did not measure."""
    verification: Verification
    identification: Identification | None
    fairness: Fairness
    detection_failures: dict[str, DetectionFailures] | None
    clusters: Clusters | None
    suspects: dict[str, list[SuspectPair]]
    inputs: dict[str, str] = {}
    """Each input's SHA-256, by its role."""
    tsne: dict[str, list[tuple[float, float]]] | None = optional_field()
    answers: dict[str, list[float]] | None = optional_field()
    """For paired tests: the predictions of Rezgui et al.'s classifiers, and the fields of `SubjectOutcomes`."""

    head: HeadRecord | None = optional_field()
    unprotected: "Audit | None" = optional_field()
    tradeoff: Tradeoff | None = optional_field()
    fitted_on_these_people: bool | None = optional_field()
    irreversibility: Irreversibility | None = optional_field()
    unlinkability: Unlinkability | None = optional_field()

    # Only the pipeline's results have the following fields.
    variant: str | None = optional_field()
    backbone_name: str | None = optional_field()
    trained_on: str | None = optional_field()
    tested_on: str | None = optional_field()
    scope: str | None = optional_field()
    protocol: PairProtocolResult | None = optional_field()
    milliseconds: Timings | None = optional_field()

    @computed_field  # type: ignore[prop-decorator]
    @property
    def leakage(self) -> Leakage | None:
        """The leakage of gender, or None if neither the store nor a model provides gender labels."""
        return self.attributes.get(GENDER)

    @property
    def primary_leakage(self) -> Leakage | None:
        """The leakage of the first audited attribute."""
        return next(iter(self.attributes.values()), None)
