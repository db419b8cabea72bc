"""The training loop of the angular head."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor
from torch.optim.adam import adam

from faceveil.core.accelerator import get_training_device
from faceveil.core.arrays import l2_normalize, release_pages
from faceveil.core.attributes import GENDER
from faceveil.core.errors import FaceveilError
from faceveil.core.parallel import create_progress_bar
from faceveil.core.templates import Templates
from faceveil.io.genders import FEMALE
from faceveil.methods.angular import AngularOptions
from faceveil.methods.angular.losses import LossTerm, create_loss_terms
from faceveil.methods.angular.network import AngularHead
from faceveil.methods.protocol import Candidate

MAX_GRADIENT_NORM = 5
ADAM_OPTIONS = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0, "amsgrad": False, "maximize": False}


class AngularTrainer:
    """Minimizes the weighted sum of `terms` over the parameters of `network`, with Adam."""

    def __init__(self, network: AngularHead, terms: Mapping[str, LossTerm], learning_rate: float) -> None:
        self.network, self.terms, self.learning_rate = network, terms, learning_rate
        self._parameters: list[Tensor] = list(network.parameters())
        # `torch.optim.Adam` would hold this state, but spends over a second importing torch's compiler.
        self._moments = [[torch.zeros_like(weight) for weight in self._parameters] for _ in range(2)]
        self._step_counts = [weight.new_zeros((), dtype=torch.float32) for weight in self._parameters]

    def run_step(self, embeddings: Tensor, subjects: Tensor) -> Tensor:
        """Train on one batch, whose first half is female. Return the total loss, and then each unweighted term."""
        batch = self.network.create_batch(embeddings, subjects)
        losses = {name: term.function(batch) for name, term in self.terms.items()}
        # A term with the weight 0 is only recorded, so that it cannot change the result even by rounding.
        total = torch.stack([term.weight * losses[name] for name, term in self.terms.items() if term.weight]).sum()
        self.network.zero_grad()
        total.backward()
        with torch.no_grad():
            torch.nn.utils.clip_grad_norm_(self.network.layers.parameters(), MAX_GRADIENT_NORM)
            gradients = [weight.grad for weight in self._parameters]
            state = (*self._moments, [], self._step_counts)
            adam(self._parameters, gradients, *state, fused=True, lr=self.learning_rate, **ADAM_OPTIONS)
            return torch.stack([total, *losses.values()])


def fit_angular_candidates(train: Templates, options: AngularOptions) -> Iterator[Candidate]:
    """Train the angular head on `train`, and yield a candidate at every checkpoint."""
    if options.attribute != GENDER:
        raise FaceveilError(f"The angular head is defined for gender only, and cannot hide '{options.attribute}'.")
    rng, device, is_female = np.random.default_rng(options.seed), get_training_device(), train.column(GENDER) == FEMALE
    views = train.embeddings[:, None] if train.views is None else train.views
    with _seed_torch(options.seed):
        network = AngularHead(train.width, torch.from_numpy(np.bincount(train.person, is_female) > 0)).to(device)
        trainer = AngularTrainer(network, create_loss_terms(options), options.learning_rate)
    curve: list[dict[str, float]] = []
    for epoch in create_progress_bar(range(1, options.epochs + 1), "Training", unit="epoch"):
        batches = sample_balanced_batches(is_female, options.batch_size, rng)
        loss_sums = torch.zeros(1 + len(trainer.terms), dtype=torch.float64, device=device)
        # A project's loss term may draw random numbers.
        with _seed_torch(int(rng.spawn(1)[0].integers(1 << 31))):
            for indices in batches:
                embeddings = l2_normalize(views[indices, rng.integers(views.shape[1], size=len(indices))])
                inputs = (torch.from_numpy(values).to(device) for values in (embeddings, train.person[indices]))
                loss_sums += trainer.run_step(*inputs)
                release_pages(views)
        losses = dict(zip(("loss", *trainer.terms), (loss_sums / len(batches)).round(decimals=4).tolist(), strict=True))
        if invalid_names := [name for name, value in losses.items() if not np.isfinite(value)]:
            raise FaceveilError(
                f"Training diverged in epoch {epoch}: these losses are not finite: {', '.join(invalid_names)}. "
                "Lower the weights of the terms or the learning rate."
            )
        curve.append({"epoch": epoch, **losses})
        if epoch % options.checkpoint_every == 0 or epoch == options.epochs:
            head = network.export().with_record(adds_mirror=options.add_mirror or None)
            yield Candidate({"epoch": epoch}, head, curve.copy())


@contextmanager
def _seed_torch(seed: int) -> Iterator[None]:
    """Seed torch's generators, and restore the caller's state afterwards."""
    with torch.random.fork_rng(devices=range(torch.cuda.device_count())):
        torch.manual_seed(seed)
        yield


def sample_balanced_batches(is_female: np.ndarray, batch_size: int, rng: np.random.Generator) -> np.ndarray:
    """Return the row indices of one epoch, steps × `batch_size`. The first half of each batch is female."""
    step_count, half_size = -(-len(is_female) // batch_size), batch_size // 2
    halves = []
    for indices in (np.flatnonzero(is_female), np.flatnonzero(~is_female)):
        permutations = [rng.permutation(indices) for _ in range(-(-step_count * half_size // len(indices)))]
        halves.append(np.concatenate(permutations)[: step_count * half_size].reshape(step_count, half_size))
    return np.hstack(halves)
