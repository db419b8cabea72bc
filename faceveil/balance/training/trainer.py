"""Resumable SGD training, on one process or several."""

import copy
import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from faceveil.balance.training.distributed import ProcessGroup
from faceveil.balance.training.examples import TrainingExamples
from faceveil.balance.training.losses import create_loss
from faceveil.balance.training.recipes import TrainingRecipe
from faceveil.core.accelerator import create_autocast_context
from faceveil.core.parallel import create_progress_bar
from faceveil.core.records import Json
from faceveil.extraction.backbones.networks import IRESNET_DEPTHS, build_iresnet, build_small_network
from faceveil.io.files import write_atomically

MOMENTUM, WEIGHT_DECAY = 0.9, 5e-4
EMBEDDING_BATCH_SIZE = 128


class DivergenceError(Exception):
    """The loss or the validation score is not finite. The message names the step."""


def create_untrained_model(recipe: TrainingRecipe, examples: TrainingExamples) -> nn.Module:
    """Return the network of `recipe`, initialized from its seed."""
    torch.manual_seed(recipe.seed)
    if recipe.network != "head":
        return build_small_network() if recipe.network == "small" else build_iresnet(IRESNET_DEPTHS[recipe.network])
    # A head starts as the identity map.
    head = nn.Linear(dimension := examples.values.shape[1], dimension, bias=False)
    nn.init.eye_(head.weight)
    return head


class TrainingModel(nn.Module):
    """A network with its loss."""

    def __init__(self, recipe: TrainingRecipe, examples: TrainingExamples, process_group: ProcessGroup) -> None:
        super().__init__()
        self.recipe, self.examples, self.process_group = recipe, examples, process_group
        self.network = create_untrained_model(recipe, examples).eval()
        dimension = self.network(examples.load_inputs(np.arange(1), torch.device("cpu"))).shape[1]
        self.loss = create_loss(recipe, int(examples.subject.max()) + 1, dimension)
        self.to(process_group.device, memory_format=torch.channels_last).train()

    def forward(self, step: int) -> Tensor:
        """Return the loss on the batch of `step`."""
        indices, flip_mask = self.examples.sample_batch(self.recipe, step)
        local_rows, device = slice(self.process_group.rank, None, self.process_group.size), self.process_group.device
        with create_autocast_context(device, self.recipe.mixed_precision):
            features = self.network(
                self.examples.load_inputs(indices[local_rows], device, flip_mask[local_rows])
            ).float()
            subject = torch.from_numpy(self.examples.subject[indices]).to(device)
            return self.loss(self.process_group.gather_batch(features, len(indices)), subject)

    def embed(self, examples: TrainingExamples) -> np.ndarray:
        """Return the N×D float32 embeddings of `examples`, computed in evaluation mode."""
        batches = np.array_split(np.arange(len(examples)), math.ceil(len(examples) / EMBEDDING_BATCH_SIZE))
        self.eval()
        with torch.no_grad(), create_autocast_context(self.process_group.device, self.recipe.mixed_precision):
            features = torch.cat(
                [self.network(examples.load_inputs(rows, self.process_group.device)) for rows in batches]
            )
        self.train()
        return features.float().cpu().numpy()


def train_model(
    recipe: TrainingRecipe, examples: TrainingExamples, validate: Callable[[TrainingModel], float], progress_file: Path
) -> tuple[nn.Module, Json]:
    """Train the network of `recipe`, and select the checkpoint with the best validation score.

    Args:
        recipe: The hyperparameters.
        examples: The training samples.
        validate: A function that scores the model. Higher is better.
        progress_file: The checkpoint that is written at each validation, and from which a run resumes.

    Returns:
        The selected network, and a history with the keys "curve" and "best_step".

    Raises:
        DivergenceError: If the loss or the validation score is not finite.
    """
    process_group = ProcessGroup.join()
    model = TrainingModel(recipe, examples, process_group)
    optimiser = torch.optim.SGD(model.parameters(), 0, MOMENTUM, weight_decay=WEIGHT_DECAY, fused=True)
    should_resume = not process_group.rank and progress_file.exists()
    saved_state = torch.load(progress_file, "cpu", weights_only=True) if should_resume else None
    state = process_group.broadcast(saved_state) or {"curve": [], "best": None}
    if state["curve"]:
        model.load_state_dict(state["learner"])
        optimiser.load_state_dict(state["optimiser"])
    parallel_model, curve, losses = process_group.wrap_model(model), state["curve"], []
    for step in create_progress_bar(range(curve[-1]["step"] if curve else 0, recipe.steps), "Training", unit="step"):
        optimiser.param_groups[0]["lr"] = recipe.get_learning_rate(step)
        optimiser.zero_grad()
        (loss := parallel_model(step)).backward()
        optimiser.step()
        losses.append(loss.item())
        if not math.isfinite(losses[-1]):
            raise DivergenceError(f"diverged at step {step + 1:,}")
        if (step + 1) % recipe.validate_every and step + 1 < recipe.steps:
            continue
        if not math.isfinite(score := process_group.broadcast(None if process_group.rank else validate(model))):
            raise DivergenceError(f"diverged by step {step + 1:,}")
        if all(score >= point["validation"] for point in curve):
            state |= {"best": copy.deepcopy(model.network.state_dict()), "best_step": step + 1}
        curve.append({"step": step + 1, "loss": float(np.mean(losses)), "validation": score})
        losses.clear()
        if not process_group.rank:
            with write_atomically(progress_file) as temporary_path:
                torch.save(state | {"learner": model.state_dict(), "optimiser": optimiser.state_dict()}, temporary_path)
    network = create_untrained_model(recipe, examples)
    network.load_state_dict(state["best"])
    return network.eval(), {"curve": curve, "best_step": state["best_step"]}
