"""The angular head as a PyTorch module."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from faceveil.core.accelerator import create_autocast_context, get_matmul_dtype
from faceveil.methods.angular.losses import Batch
from faceveil.methods.head import Head

NEGATIVE_SLOPE = 0.2


class IdentityProducts(torch.autograd.Function):
    """The two products with the normalized identity weights: cosines (B, S), and each gender's sum (2, D).

    Autograd would allocate and add five S×D gradients for the weights. This function computes their sum directly.
    """

    @staticmethod
    def forward(context: Any, features: Tensor, weights: Tensor, gender_masks: Tensor) -> tuple[Tensor, Tensor]:
        # Scaling the products is cheaper than normalizing the S×D weights.
        inverse_norms = 1 / torch.linalg.vector_norm(weights, dim=1)
        dtype = get_matmul_dtype(weights.device) if weights.dtype == torch.float32 else weights.dtype
        rounded_features, rounded_weights = features.to(dtype), weights.to(dtype)
        cosines = (rounded_features @ rounded_weights.T) * inverse_norms
        context.save_for_backward(rounded_features, rounded_weights, weights, gender_masks, inverse_norms, cosines)
        return cosines, ((gender_masks * inverse_norms).to(dtype) @ rounded_weights).to(weights.dtype)

    @staticmethod
    def backward(context: Any, cosine_gradient: Tensor, sum_gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        features, rounded_weights, weights, gender_masks, inverse_norms, cosines = context.saved_tensors
        factors = (torch.cat([cosine_gradient, gender_masks]) * inverse_norms).to(features.dtype)
        weight_gradient = (factors.T @ torch.cat([features, sum_gradient.to(features.dtype)])).to(weights.dtype)
        # Normalization removes the component of each identity's gradient along its weights.
        radial = torch.linalg.vecdot(cosine_gradient, cosines, dim=0)
        radial += torch.linalg.vecdot(gender_masks, sum_gradient @ weights.T, dim=0) * inverse_norms
        weight_gradient.addcmul_(weights, (-radial * inverse_norms**2)[:, None])
        return (factors[: len(features)] @ rounded_weights).to(weights.dtype), weight_gradient, None


class AngularHead(nn.Module):
    """Rezgui et al.'s two-layer network, with the identity weights that only training uses.

    Args:
        dimension: The dimension D of the input and of the output.
        is_female_subject: Shape (S,). The gender of each training subject.
    """

    gender_masks: Tensor

    def __init__(self, dimension: int, is_female_subject: Tensor) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(dimension, dimension), nn.LeakyReLU(NEGATIVE_SLOPE), nn.Linear(dimension, dimension)
        )
        self.identity_weights = nn.Parameter(0.01 * torch.randn(len(is_female_subject), dimension))
        self.register_buffer("gender_masks", torch.stack([is_female_subject, ~is_female_subject]).float())

    def forward(self, embeddings: Tensor) -> Tensor:
        """Return the protected templates (B, D) of normalized `embeddings` (B, D). They have unit length."""
        with create_autocast_context(embeddings.device):
            output = self.layers(embeddings)
        return functional.normalize(output.to(embeddings.dtype))

    def create_batch(self, embeddings: Tensor, subjects: Tensor) -> Batch:
        """Return the inputs of the loss terms for `embeddings` (B, D), whose first half is female."""
        features, weights = self(embeddings), self.identity_weights
        cosines, sums = IdentityProducts.apply(features, weights, self.gender_masks)
        return Batch(embeddings, features, subjects, cosines, functional.normalize(sums), weights)

    def export(self) -> Head:
        """Return the layers as a head. The identity weights are omitted: they are templates of training subjects."""
        names = ("first", "first_bias", "second", "second_bias")
        arrays = [weight.detach().cpu().numpy() for weight in self.layers.parameters()]
        nodes = f"""
            hidden = Gemm<transB=1>(x, first, first_bias)
            active = LeakyRelu<alpha={NEGATIVE_SLOPE}>(hidden)
            y = Gemm<transB=1>(active, second, second_bias)
        """
        return Head.from_graph(nodes, dict(zip(names, arrays, strict=True)), len(arrays[0]), len(arrays[2]))
