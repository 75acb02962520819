"""A per-task reference implementation of ABPML, from the equations of Sun et al. 2021, without Pyro.

It shares no code with the library. The benchmark times it as a baseline, and the tests compare the library
with it. `m` and `v` are the images' means and variances, and `mu` and `s` are those of the class posteriors.
Images are sorted by class, and `sizes[c]` is the number in class c.
"""

from dataclasses import dataclass

import higher
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap

BatchNormStats = list[tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Recipe:
    """The inner loop's settings. `policy` selects the batch-norm statistics, like `normalisation`."""

    steps: int
    rate: float
    policy: str = "pooled"
    first_order: bool = False


class Network(nn.Module):
    """Conv-4 in standard PyTorch operations, with copies of the parameters of `learner` in the same order."""

    def __init__(
        self, learner: nn.Module, convolution_dtype: torch.dtype | None = None, channels_last: bool = False
    ) -> None:
        super().__init__()
        self.weights = nn.ParameterList(weight.detach().clone() for weight in learner.parameters())
        self.register_buffer("pixel_mean", learner.get_buffer("backbone.encoder.pixel_mean").clone())
        self.register_buffer("pixel_std", learner.get_buffer("backbone.encoder.pixel_std").clone())
        self.convolution_dtype, self.channels_last = convolution_dtype, channels_last

    def forward(
        self, images: Tensor, fixed_stats: BatchNormStats | None = None
    ) -> tuple[Tensor, Tensor, BatchNormStats]:
        """Return `m` and `v` for `images`, and the batch-norm statistics: `fixed_stats` or their own."""
        *blocks, matrix, offset, w, b = (getattr(self.weights, str(index)) for index in range(20))
        dtype = self.convolution_dtype or images.dtype
        x, batch_stats = ((images - self.pixel_mean) / self.pixel_std).to(dtype), []
        if self.channels_last:  # faster, but unsupported by vmap
            x = x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
        for index in range(4):
            filters, bias, gain, shift = blocks[4 * index : 4 * index + 4]
            x = F.conv2d(x, filters.to(dtype), bias.to(dtype), padding=1).to(images.dtype)
            if fixed_stats is None:
                mean = x.mean((0, 2, 3))
                batch_stats.append((mean, (x - mean[:, None, None]).square().mean((0, 2, 3))))
            mean, var = (fixed_stats or batch_stats)[index]
            scale = gain / (var + 1e-5).sqrt()
            x = torch.addcmul((shift - mean * scale)[:, None, None], x, scale[:, None, None]).to(dtype)
            x = F.max_pool2d(x, 2).relu()
        m, r = (F.linear(x.flatten(1), matrix.to(dtype)) + offset).chunk(2, -1)
        return m, w.abs() * r.sigmoid() + b.abs(), fixed_stats or batch_stats


def compute_posterior(m: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Return `mu` and `s` (Eq. 6) for `m` and `v` of shape `(num_images, latent_size)`."""
    s = 1 / (1 / v).mean(-2)
    return s * (m / v).mean(-2), s


def kl(mu: Tensor, s: Tensor, m: Tensor, v: Tensor) -> Tensor:
    """Return KL(N(`mu`, `s`) ‖ N(`m`, `v`)), summed over the last dimension."""
    return 0.5 * ((s + (mu - m) ** 2) / v - 1 + v.log() - s.log()).sum(-1)


def prototypes(m: Tensor, v: Tensor, sizes: list[int]) -> tuple[Tensor, Tensor]:
    """Return `mu` and `s` of shape `(num_classes, latent_size)` for classes of the given `sizes`."""
    mu, s = zip(*map(compute_posterior, m.split(sizes), v.split(sizes)), strict=True)
    return torch.stack(mu), torch.stack(s)


def equation_9(mu: Tensor, s: Tensor, m: Tensor) -> Tensor:
    """Return the class log-probabilities of `m` under N(`mu`, `s`), of shape `(num_images, num_classes)`."""
    return (-0.5 * ((m[:, None] - mu) ** 2 / s + s.log()).sum(-1)).log_softmax(-1)


def cross_entropy(log_probs: Tensor, sizes: list[int]) -> Tensor:
    return -torch.cat([rows[:, label] for label, rows in enumerate(log_probs.split(sizes))]).mean()


def compute_support_loss(m: Tensor, v: Tensor, sizes: list[int]) -> Tensor:
    """Return the inner loss for `m` and `v`: the cross-entropy plus the KL term of Eq. 7."""
    mu, s = prototypes(m, v, sizes)
    priors = [
        class_parameters if len(class_parameters[0]) > 1 else compute_posterior(m, v)
        for class_parameters in zip(m.split(sizes), v.split(sizes), strict=True)
    ]
    divergence = torch.stack([kl(mu[c], s[c], *prior).mean() for c, prior in enumerate(priors)]).mean()
    return cross_entropy(equation_9(mu, s, m), sizes) + divergence


def classify(
    network, support: Tensor, sizes: list[int], query: Tensor, fixed_stats: BatchNormStats | None, policy: str
) -> Tensor:
    """Return the log-probabilities of `query` given `support`, without adapting `network`."""
    m, v, stats = network(support, fixed_stats)
    return equation_9(*prototypes(m, v, sizes), network(query, None if policy == "query" else stats)[0])


def higher_task(
    network: Network,
    support: Tensor,
    sizes: list[int],
    query: Tensor,
    fixed_stats: BatchNormStats | None,
    recipe: Recipe,
) -> Tensor:
    """Return the log-probabilities of `query` after Algorithm 1's inner loop on `support`, using higher."""
    sgd = torch.optim.SGD(network.parameters(), lr=recipe.rate)
    detach = (lambda gradients: [g.detach() for g in gradients]) if recipe.first_order else None
    with higher.innerloop_ctx(network, sgd, copy_initial_weights=False) as (adapted_network, optimizer):
        # New nodes for φ, so that its gradient does not also flow through statistics computed with θ.
        adapted_network.update_params([weight.view_as(weight) for weight in network.parameters()])
        for _ in range(recipe.steps):
            optimizer.step(
                compute_support_loss(*adapted_network(support, fixed_stats)[:2], sizes), grad_callback=detach
            )
        return classify(adapted_network, support, sizes, query, fixed_stats, recipe.policy)


def _prepare_batch(network: Network, support: Tensor, query: Tensor, ways: int, recipe: Recipe) -> tuple:
    """Return the pooled statistics if `recipe` uses them, and the class sizes of `support` and `query`."""
    fixed_stats = network(support.flatten(0, 1))[2] if recipe.policy == "pooled" else None
    return fixed_stats, [support.shape[1] // ways] * ways, [query.shape[1] // ways] * ways


def predict_with_torchopt(
    network: Network,
    support: Tensor,
    sizes: list[int],
    query: Tensor,
    fixed_stats: BatchNormStats | None,
    recipe: Recipe,
) -> Tensor:
    """Compute the same result as `higher_task`, using TorchOpt."""
    import torchopt

    weights = {name: value.view_as(value) for name, value in network.named_parameters()}
    optimizer = torchopt.sgd(recipe.rate)
    state = optimizer.init(weights)

    def call_adapted(*args: object) -> tuple:
        return functional_call(network, weights, args)

    for _ in range(recipe.steps):
        loss = compute_support_loss(*call_adapted(support, fixed_stats)[:2], sizes)
        gradients = torch.autograd.grad(loss, list(weights.values()), create_graph=True)
        updates, state = optimizer.update(dict(zip(weights, gradients, strict=True)), state, inplace=False)
        weights = torchopt.apply_updates(weights, updates, inplace=False)
    return classify(call_adapted, support, sizes, query, fixed_stats, recipe.policy)


def higher_loss(
    network: Network, support: Tensor, query: Tensor, ways: int, recipe: Recipe, task=higher_task
) -> Tensor:
    """Return the meta-loss of `support` and `query`, `(num_tasks, num_images, ...)`, one task at a time."""
    fixed_stats, sizes, query_sizes = _prepare_batch(network, support, query, ways, recipe)
    losses = [
        cross_entropy(task(network, images, sizes, queries, fixed_stats, recipe), query_sizes)
        for images, queries in zip(support, query, strict=True)
    ]
    return torch.stack(losses).mean()


def predict_without_meta_gradient(
    network: Network, support: Tensor, sizes: list[int], query: Tensor, fixed_stats, recipe: Recipe
) -> Tensor:
    """Compute the same result as `higher_task` for evaluation, freeing the graph after each inner step."""
    sgd = torch.optim.SGD(network.parameters(), lr=recipe.rate)
    with higher.innerloop_ctx(network, sgd, track_higher_grads=False) as (adapted_network, optimizer):
        for _ in range(recipe.steps):
            optimizer.step(compute_support_loss(*adapted_network(support, fixed_stats)[:2], sizes))
        with torch.no_grad():
            return classify(adapted_network, support, sizes, query, fixed_stats, recipe.policy)


def vmap_loss(network: Network, support: Tensor, query: Tensor, ways: int, recipe: Recipe) -> Tensor:
    """Compute the same result as `higher_loss`, vectorized over tasks with `torch.func.vmap`."""
    fixed_stats, sizes, query_sizes = _prepare_batch(network, support, query, ways, recipe)

    def compute_inner_loss(weights: dict[str, Tensor], images: Tensor) -> Tensor:
        return compute_support_loss(*functional_call(network, weights, (images, fixed_stats))[:2], sizes)

    def compute_task_loss(images: Tensor, queries: Tensor) -> Tensor:
        weights = dict(network.named_parameters())
        for _ in range(recipe.steps):
            gradients = grad(compute_inner_loss)(weights, images)
            weights = {name: value - recipe.rate * gradients[name] for name, value in weights.items()}

        def call_adapted(*args: object) -> tuple:
            return functional_call(network, weights, args)

        return cross_entropy(
            classify(call_adapted, images, sizes, queries, fixed_stats, recipe.policy), query_sizes
        )

    return vmap(compute_task_loss)(support, query).mean()
