"""Backbone training: losses, schedules, resumption and data parallelism."""

import math
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from faceveil.balance.training.distributed import ProcessGroup
from faceveil.balance.training.examples import TrainingExamples
from faceveil.balance.training.losses import CombinedMargin, Softmax, Triplet
from faceveil.balance.training.recipes import TrainingRecipe, create_preset_recipe
from faceveil.balance.training.trainer import DivergenceError, TrainingModel, train_model
from faceveil.balance.training.validation import CheckpointValidator
from faceveil.extraction.backbones.networks import PReLU
from tests.conftest import ROOT, run_program
from tests.populations import generate_population

LOSSES = ("softmax", "combined-margin", "triplet")
NOISE_EXAMPLES = TrainingExamples(
    np.random.default_rng(0).integers(0, 256, (24, 112, 112, 3), np.uint8), np.arange(24), np.arange(24) // 4
)


def create_unit_vectors(*angles):
    return torch.tensor([[math.cos(angle), math.sin(angle)] for angle in angles])


def test_softmax_loss_matches_hand_calculation():
    loss = Softmax(2, 2)
    loss.load_state_dict({"classifier.weight": torch.eye(2), "classifier.bias": torch.tensor([0.0, 1])})
    assert loss(torch.tensor([[3.0, 1]]), torch.tensor([0])).item() == pytest.approx(math.log(1 + math.exp(-1)))


def test_combined_margin_loss_matches_hand_calculation():
    loss = CombinedMargin(2, 2, 64)
    loss.load_state_dict({"centres": 3 * create_unit_vectors(0, 1.5)})
    # The feature is 0.5 from its own centre and 1 from the other.
    expected = math.log(1 + math.exp(64 * (math.cos(1) - (math.cos(0.5 + 0.3) - 0.2))))
    assert loss(2 * create_unit_vectors(0.5), torch.tensor([0])).item() == pytest.approx(expected, rel=1e-4)


def test_triplet_loss_selects_semi_hard_negative():
    # From the first, the negative at 0.2 is too hard and the one at -0.6 is semi-hard. The second has none.
    loss = Triplet()(create_unit_vectors(0, 0.5, 0.2, -0.6, 3), torch.tensor([0, 0, 1, 2, 3]))
    assert loss.item() == pytest.approx(2 * math.cos(0.6) - 2 * math.cos(0.5) + 0.3, rel=1e-4)


def generate_noisy_examples(seed):
    """Return examples in which half of the dimensions are noise, which a head can learn to ignore."""
    templates = generate_population(60, 60, 4, width=16, noise=0.2, seed=seed)
    values = np.hstack([templates.embeddings, 1.5 * np.random.default_rng(seed).standard_normal((480, 16), np.float32)])
    return TrainingExamples(values, np.arange(480), templates.person)


@pytest.mark.parametrize("loss", LOSSES)
def test_each_loss_improves_validation_score(loss, tmp_path):
    recipe, validate = (
        TrainingRecipe("head", loss, 300, 64, 0.1, 100, scale=16),
        CheckpointValidator(generate_noisy_examples(1)),
    )
    history = train_model(recipe, generate_noisy_examples(0), validate, tmp_path / "p.pt")[1]
    best = max(history["curve"], key=lambda point: (point["validation"], point["step"]))
    assert best["validation"] > validate(TrainingModel(recipe, generate_noisy_examples(0), ProcessGroup.join())) + 0.4
    assert history["best_step"] == best["step"]


@pytest.mark.slow
def test_iresnet_training_reduces_loss(tmp_path):
    examples = TrainingExamples(NOISE_EXAMPLES.values, np.array([0, 1, 4, 5]), np.array([0, 0, 1, 1]))
    curve = train_model(
        TrainingRecipe("iresnet50", "softmax", 4, 4, 0.001, 2), examples, lambda _: 0, tmp_path / "p.pt"
    )[1]["curve"]
    assert curve[1]["loss"] < curve[0]["loss"]


def test_preset_schedules_match_paper():
    full, ratio = (
        create_preset_recipe("vggface2", "iresnet50", "softmax", True),
        create_preset_recipe("ms1mv2", "iresnet50", "triplet", False),
    )
    assert (full.steps, full.batch, ratio.steps, ratio.batch) == (200_000, 512, 200_000, 240)
    assert [full.get_learning_rate(step) for step in (0, 100_000, 140_000, 160_000)] == pytest.approx(
        [0.1, 0.01, 1e-3, 1e-4]
    )
    assert ratio.get_learning_rate(0) == 0.05


def run_short_training(loss, file, validate=lambda _: 0):
    return train_model(
        TrainingRecipe("small", loss, 4, 15, 0.003, 2, mixed_precision=False, scale=16), NOISE_EXAMPLES, validate, file
    )[0].state_dict()


def test_interrupted_training_resumes_to_same_weights(tmp_path):
    scores = iter([0])
    with pytest.raises(StopIteration):
        run_short_training("softmax", tmp_path / "p.pt", lambda _: next(scores))
    scores = iter([0])  # A restart from step 0 would validate twice.
    resumed = run_short_training("softmax", tmp_path / "p.pt", lambda _: next(scores))
    torch.testing.assert_close(resumed, run_short_training("softmax", tmp_path / "whole.pt"), rtol=0, atol=0)


def test_divergence_error_names_step(tmp_path):
    recipe = replace(create_preset_recipe("cpu", "head", "softmax", False), learning_rate=1e12)
    with pytest.raises(DivergenceError, match="diverged at step"):
        train_model(recipe, generate_noisy_examples(0), lambda _: 0, tmp_path / "p.pt")


@pytest.mark.slow
def test_two_processes_match_single_process(tmp_path):
    torchrun_options = (
        "--nproc-per-node",
        2,
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
    )
    run_program("torchrun", *torchrun_options, "-m", "tests.test_training", tmp_path, cwd=ROOT)
    for loss in LOSSES:
        single_process, two_process = (
            run_short_training(loss, tmp_path / f"alone {loss}"),
            torch.load(tmp_path / f"{loss}.pt")["best"],
        )
        torch.manual_seed(0)
        initial = TrainingModel(
            TrainingRecipe("small", loss, 1, 1, 1, 1), NOISE_EXAMPLES, ProcessGroup.join()
        ).network.state_dict()
        names = [name for name in single_process if "num_batches" not in name]
        error, update_norm = (
            sum((single_process[name] - other[name]).square().sum() for name in names) ** 0.5
            for other in (two_process, initial)
        )
        layer_error, layer_update_norm = (
            (single_process["1.weight"] - other["1.weight"]).norm() for other in (two_process, initial)
        )
        assert max(error / update_norm, layer_error / layer_update_norm) < 0.02


def test_bfloat16_prelu_gradients_match_torch():
    torch.manual_seed(0)
    feature_maps, output_gradient = torch.randn(2, 4, 3, 5, 5).bfloat16()
    layer = PReLU(3)
    torch.nn.init.normal_(layer.weight)
    actual = torch.autograd.grad(layer(feature_maps.requires_grad_()), (feature_maps, layer.weight), output_gradient)
    expected = torch.autograd.grad(
        torch.prelu(feature_maps.float(), layer.weight), (feature_maps, layer.weight), output_gradient.float()
    )
    torch.testing.assert_close(actual, expected, rtol=0.02, atol=0.05)


if __name__ == "__main__":
    for name in LOSSES:
        run_short_training(name, Path(sys.argv[1]) / f"{name}.pt")
