"""`HeadTransformer` in scikit-learn's tools, and torch modules and functions as heads."""

import pickle

import numpy as np
import pytest
import sklearn
import torch
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedGroupKFold, cross_val_score
from sklearn.pipeline import Pipeline

from faceveil import FaceveilError, HeadTransformer
from faceveil.methods.head_conversion import convert_to_head
from tests.populations import generate_population, is_female

TEMPLATES = generate_population(70, 70, 2, width=16, mean=2)
EMBEDDINGS, LABELS, GROUPS = TEMPLATES.embeddings, is_female(TEMPLATES).astype(int), TEMPLATES.person

pytestmark = pytest.mark.usefixtures("kernel_attackers_only")


def score_pipeline(head, **arguments):
    pipeline = Pipeline([("head", head), ("attacker", LogisticRegression())])
    return cross_val_score(pipeline, EMBEDDINGS, LABELS, cv=StratifiedGroupKFold(2), error_score="raise", **arguments)


def test_pipeline_hides_the_labels_in_cross_validation_with_and_without_metadata_routing():
    assert score_pipeline("passthrough", groups=GROUPS).mean() > 0.9
    assert score_pipeline(HeadTransformer(), groups=GROUPS, params={"head__groups": GROUPS}).mean() < 0.7
    with sklearn.config_context(enable_metadata_routing=True):
        assert score_pipeline(HeadTransformer("leace"), params={"groups": GROUPS}).mean() < 0.7


def test_clone_keeps_the_settings_and_pickle_keeps_the_head():
    transformer = HeadTransformer("leace", key=False).set_params(method="angular", epochs=1)
    protected = transformer.fit_transform(EMBEDDINGS, LABELS, groups=GROUPS)
    assert transformer.head_.record.strength == {"epoch": 1}
    assert len(transformer.get_feature_names_out()) == protected.shape[1]
    assert np.array_equal(pickle.loads(pickle.dumps(transformer)).transform(EMBEDDINGS), protected)
    assert clone(transformer).get_params() == {"method": "angular", "key": False, "epochs": 1}
    with pytest.raises(NotFittedError):
        clone(transformer).transform(EMBEDDINGS)
    with pytest.raises(FaceveilError, match="Unknown setting 'epoks'"):
        HeadTransformer("angular", epoks=1).fit(EMBEDDINGS, LABELS, GROUPS)


def test_module_and_function_give_their_own_output_as_a_head():
    module = torch.nn.Sequential(torch.nn.Linear(16, 5), torch.nn.Dropout())
    weight, bias = (tensor.detach().numpy() for tensor in module.parameters())
    for model in (module, lambda embeddings: embeddings @ weight.T + bias):
        protected = convert_to_head(model, EMBEDDINGS[:8]).without_key().protect(TEMPLATES)
        assert protected.embeddings == pytest.approx(EMBEDDINGS @ weight.T + bias, abs=1e-5)
    assert module.training


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda embeddings: 1 / 0, "ZeroDivisionError"),
        (lambda embeddings: embeddings[0], r"maps \(8, 16\) to \(16,\)"),
        (lambda embeddings: embeddings * np.nan, "NaN"),
        (lambda embeddings: embeddings[:, : len(embeddings)], "must be fixed"),
    ],
)
def test_invalid_function_is_rejected_with_its_cause(function, message):
    with pytest.raises(FaceveilError, match=message):
        convert_to_head(function, EMBEDDINGS[:8]).transform(EMBEDDINGS)
