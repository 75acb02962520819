"""A per-task reference implementation of E³BM in standard PyTorch, for the benchmark and the tests."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

from ppl_meta.models.encoders.conv4 import PIXEL_MEAN, PIXEL_STD
from ppl_meta.structures.episode import Episode


def apply_hyperprior_network(network: nn.Module, inputs: Tensor, step: int, state):
    """Return the output of the linear or LSTM `network` Ψ for `inputs` at `step`, and its new `state`."""
    if hasattr(network, "weight"):
        return network.weight[step, 0] @ inputs + network.bias[step, 0], None
    state = state or [inputs.new_zeros(1, 1)] * 2
    state = torch.lstm_cell(inputs[None], state, *network.parameters())
    return state[0][0, 0], state


def ensemble(hyperprior: nn.Module, theta: list[Tensor], compute_gradients, compute_logits) -> Tensor:
    """Adapt `theta` with the rates of `hyperprior`, and return the ensemble's query log-probabilities.

    `compute_gradients(theta)` returns the gradients, the mean feature and the classifier's gradient.
    `compute_logits(theta)` returns the query logits.
    """
    theta = [weight if weight.requires_grad else weight.detach().requires_grad_() for weight in theta]
    weighted_sum, states = 0, [None, None]
    for step in range(len(hyperprior.base_rates)):
        gradients, mean_feature, class_gradient = compute_gradients(theta)
        inputs = torch.cat([mean_feature, (class_gradient.square().mean(0) + 1e-12).sqrt()])
        rate, states[0] = apply_hyperprior_network(hyperprior.rate_network, inputs, step, states[0])
        ensemble_weight, states[1] = apply_hyperprior_network(
            hyperprior.vote_network, inputs, step, states[1]
        )
        rate = hyperprior.base_rates[step] + hyperprior.rate_scale * rate
        theta = [weight - rate * gradient for weight, gradient in zip(theta, gradients, strict=True)]
        weighted_sum = weighted_sum + (
            hyperprior.base_votes[step] + hyperprior.vote_scale * ensemble_weight
        ) * compute_logits(theta)
    return weighted_sum.log_softmax(-1)


def _iter_tasks(episode: Episode):
    """Yield the standardized support images, support labels, queries and query labels of `episode`."""
    mean, std = (torch.tensor(values).to(episode.query).view(-1, 1, 1) for values in (PIXEL_MEAN, PIXEL_STD))
    _, ways, shots = episode.support.slots.shape
    labels = torch.arange(ways, device=mean.device).repeat_interleave(shots)
    for support, query, query_labels in zip(
        episode.support.images, episode.query, episode.labels, strict=True
    ):
        yield (support - mean) / std, labels, (query - mean) / std, query_labels


def compute_maml_loss(learner: nn.Module, episode: Episode, autocast_dtype: torch.dtype | None) -> Tensor:
    """Return the meta-loss of a Conv-4 `learner` on `episode`, with batch statistics for each image set."""
    blocks = learner.backbone.encoder.blocks

    def forward(activations: Tensor, theta: list[Tensor]) -> tuple[Tensor, Tensor]:
        with torch.autocast(activations.device.type, autocast_dtype, enabled=autocast_dtype is not None):
            for block, filters, bias in zip(blocks, theta[0:8:2], theta[1:8:2], strict=True):
                activations = F.batch_norm(
                    F.conv2d(activations, filters, bias, padding=1), None, None, block.gain, block.shift, True
                )
                activations = F.max_pool2d(activations.relu(), 2)
        features = activations.flatten(1).to(theta[8].dtype)
        return features, F.linear(features, theta[8], theta[9][:, 0])

    def compute_task_loss(support: Tensor, labels: Tensor, query: Tensor, query_labels: Tensor) -> Tensor:
        def compute_gradients(theta: list[Tensor]) -> tuple:
            features, logits = forward(support, theta)
            gradients = torch.autograd.grad(F.cross_entropy(logits, labels), theta, create_graph=True)
            return gradients, features.mean(0), gradients[8]

        theta = [weight for block in blocks for weight in (block.filters, block.bias)] + [
            *learner.head.parameters()
        ]
        return F.nll_loss(
            ensemble(learner.hyperprior, theta, compute_gradients, lambda t: forward(query, t)[1]),
            query_labels,
        )

    return torch.stack([compute_task_loss(*task) for task in _iter_tasks(episode)]).mean()


def create_reference_network(learner: nn.Module) -> nn.Module:
    """Rebuild the residual encoder of `learner` with PyTorch's batch norm, under the same parameter names."""
    layers = learner.backbone.encoder.create_layers(learner.image_shape)
    return nn.Sequential(nn.Identity(), *layers).to(learner.updates)


def compute_mtl_loss(
    learner: nn.Module, network: nn.Module, episode: Episode, autocast_dtype: torch.dtype | None
) -> Tensor:
    """Return the meta-loss of `learner` with a cosine classifier, on an `episode` of one task."""
    prefix = "backbone/encoder/module/"
    weights = dict(learner.backbone.encoder.module.named_parameters())
    for key, scale in learner.scales.items():
        name = key.removeprefix(prefix).replace("/", ".")
        weights[name] = weights[name] * scale

    def embed_images(images: Tensor) -> Tensor:
        with torch.autocast(images.device.type, autocast_dtype, enabled=autocast_dtype is not None):
            features = functional_call(network, weights, (images,)).to(images.dtype).mean((2, 3))
        return features - features.mean(-1, keepdim=True)

    def compute_cosine_logits(features: Tensor, theta: list[Tensor]) -> Tensor:
        return 8 * F.normalize(features, dim=-1) @ F.normalize(theta[0], dim=-1).T

    ((support, labels, query, query_labels),) = _iter_tasks(episode)
    support, query = embed_images(support), embed_images(query)

    def compute_gradients(theta: list[Tensor]) -> tuple:
        gradients = torch.autograd.grad(F.cross_entropy(compute_cosine_logits(support, theta), labels), theta)
        return gradients, support.mean(0), gradients[0]

    initial_weights = support.detach().unflatten(0, episode.support.slots.shape[1:]).mean(1)
    return F.nll_loss(
        ensemble(
            learner.hyperprior,
            [initial_weights],
            compute_gradients,
            lambda t: compute_cosine_logits(query, t),
        ),
        query_labels,
    )
