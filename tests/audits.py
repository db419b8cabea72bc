"""Cached audits of small synthetic stores, for the tests of the report."""

from dataclasses import replace
from functools import cache

import numpy as np

import faceveil
from faceveil import Audit, Templates
from faceveil.evaluation.results import AcceptanceRate, Irreversibility, Linkage, MultiTemplateAccuracy, Unlinkability
from tests.populations import generate_population

DIMENSION = 16
MARKUP, FORMULA, MATHEMATICS, ESCAPE = "<script>document.title='ran'</script>", "=1+1", "_$x^$", "red\x1b[31m"


def generate_store(subject_count, seed):
    return generate_population(subject_count // 2, subject_count // 2, 2, DIMENSION, noise=0.4, mean=1.5, seed=seed)


@cache
def get_fitted_head():
    return faceveil.fit(generate_store(120, 1), budget=6, width=32, allow_leakage=True)


@cache
def generate_store_with_special_names():
    """Return a store whose identities and `site` classes are HTML, a formula, mathtext and a terminal escape."""
    templates = generate_store(100, 2)
    identity, embeddings = templates.identity.astype(object), templates.embeddings.copy()
    identity[:2], identity[2:4] = MARKUP, FORMULA
    embeddings[2] = embeddings[0]  # One sample under two identities.
    site = np.where(templates.person < 98, np.take([MARKUP, MATHEMATICS], templates.person % 2), ESCAPE)
    return Templates(embeddings, identity=identity.astype(str), gender=templates.gender, site=site)


@cache
def get_head_audit():
    """Return the audit of a store with special names under the fitted head."""
    return Audit.model_validate(
        faceveil.audit(generate_store_with_special_names(), get_fitted_head(), attributes="site", names=True)
    )


@cache
def get_unprotected_audit():
    """Return the audit of a labelled store without a head."""
    return Audit.model_validate(faceveil.audit(generate_store(220, 3), gallery_size=100))


@cache
def get_unlabelled_audit():
    """Return the audit of a store without attribute labels under the fitted head."""
    return Audit.model_validate(faceveil.audit(replace(generate_store(60, 4), attributes={}), get_fitted_head()))


@cache
def get_audit_with_all_threats():
    """Return the head's audit with fixed results for several templates, irreversibility and unlinkability."""
    result = get_head_audit()
    attack = MultiTemplateAccuracy(
        strongest=0.995, interval=(0.9, 1), attacker="any", people=100, templates=2, single_template=0.6
    )
    with_key, without_key = (
        AcceptanceRate(accepted=rate, interval=(0, 1), accepted_by_other_sample=None) for rate in (0.98, 0.002)
    )
    direct, structure = Linkage(d_sys=0.02, linked=0.01), Linkage(d_sys=0.8, linked=0.85)
    return result.copy_with(
        attributes=result.attributes | {"gender": result.leakage.copy_with(multi_template=attack, worst=0.995)},
        irreversibility=Irreversibility(
            with_key=with_key,
            without_key=without_key,
            control=1,
            fmr=0.001,
            threshold=0.3,
            people=50,
            attacker_people=50,
        ),
        unlinkability=Unlinkability(
            d_sys=0.8, direct=direct, structure=structure, same_key=structure, floor=0.03, people=100
        ),
    )
