"""Selecting the strength of a method."""

from dataclasses import replace

from faceveil.core.attributes import GENDER
from faceveil.core.errors import FaceveilError, format_truncated_list
from faceveil.core.templates import Templates
from faceveil.evaluation.attack import MIN_SUBJECT_COUNT, StoreAttack
from faceveil.evaluation.stores import Store
from faceveil.methods import create_white_box_attackers, fit_candidates, load_method
from faceveil.methods.head import Head
from faceveil.methods.options import MethodOptions
from faceveil.methods.protocol import SelfTuningMethod, TunedHead
from faceveil.methods.record import Selection, Trial, UnprotectedBaseline
from faceveil.methods.validation import TrainValidationData, compute_pooled_scores
from faceveil.metrics.tradeoff import compute_floored_pic
from faceveil.metrics.verification import compute_eer_and_threshold


def tune_head(method: str, options: MethodOptions, data: TrainValidationData, with_holdouts: bool) -> TunedHead:
    """Fit a head and select its strength: by the method's own rule if it has one, and otherwise by the PIC.

    Args:
        method: The name of the method.
        options: Its options.
        data: The training subjects and the auxiliary data.
        with_holdouts: Whether the result must have held-out subjects on which the leakage can be measured.
    """
    if isinstance(implementation := load_method(method, options), SelfTuningMethod):
        return implementation.tune(data, options, with_holdouts)
    if not with_holdouts:
        return TunedHead(select_by_pic(method, options, data))
    # A slow method is fitted only once, so the first fold is excluded from both fitting and selection.
    is_used = data.fold_indices > 0
    remaining = replace(data, templates=data.templates.select(is_used), validation_mask=data.fold_indices[is_used] == 1)
    head = select_by_pic(method, options, remaining)
    return TunedHead(head, [(head, ~is_used)])


def select_by_pic(method: str, options: MethodOptions, data: TrainValidationData) -> Head:
    """Return the candidate with the highest PIC on the validation subjects, as Rezgui et al. select theirs."""
    train, validation = (data.templates.select(mask) for mask in (~data.validation_mask, data.validation_mask))
    _require_subject_counts(train, options.attribute, MIN_SUBJECT_COUNT, "the training subjects")
    _require_subject_counts(validation, options.attribute, MIN_SUBJECT_COUNT, "the validation subjects")
    if options.select_by == "paper" and options.attribute != GENDER:
        raise FaceveilError(
            f"select_by=paper uses Rezgui et al.'s classifiers, which are defined for gender only, and the attribute "
            f"is '{options.attribute}'. Set 'select_by' to strongest."
        )
    unprotected_leakage, unprotected_eer = _measure_leakage_and_eer(validation, None, options)
    trials, best_head, best_pic = [], None, -float("inf")
    for candidate in fit_candidates(method, train, options):
        leakage, eer = _measure_leakage_and_eer(validation, candidate.head, options)
        pic = compute_floored_pic(leakage, eer, unprotected_leakage, unprotected_eer)
        trials.append(Trial(strength=candidate.strength, eer=eer, leakage=leakage, pic=pic))
        if pic > best_pic:
            best_head, best_pic = candidate.head, pic
    if best_head is None:
        raise FaceveilError(f"The method '{method}' has no strength for templates of dimension {train.width}.")
    selection = Selection(
        by=options.select_by,
        unprotected=UnprotectedBaseline(eer=unprotected_eer, leakage=unprotected_leakage),
        tried=trials,
    )
    return best_head.with_record(selection=selection, curve=candidate.curve)


def _measure_leakage_and_eer(templates: Templates, head: Head | None, options: MethodOptions) -> tuple[float, float]:
    """Return the leakage and the EER of `templates`, protected by `head` if there is one."""
    store = Store.of(templates, head)
    eer = compute_eer_and_threshold(compute_pooled_scores([store.templates]))[0]
    if options.select_by == "paper":
        from faceveil.attacks.rezgui_protocol import run_rezgui_classifiers, select_unflipped_view  # Slow to import.

        return run_rezgui_classifiers(Store.of(select_unflipped_view(templates), head).templates).mean, eer
    attack = StoreAttack(store, options.attribute)
    white_box_attackers = create_white_box_attackers(head, []) if head else []
    return attack.run([*white_box_attackers, *attack.create_fast_attackers()]).summarize_strongest().strongest, eer


def _require_subject_counts(templates: Templates, attribute: str, min_count: int, description: str) -> None:
    counts = templates.attributes[attribute].count_subjects_by_class(templates.person)
    if min(counts.values()) < min_count:
        listed = format_truncated_list([f"{count:,} {name}" for name, count in counts.items()])
        raise FaceveilError(
            f"Each class of {attribute} needs at least {min_count} subjects, and {description} are: {listed}."
        )
