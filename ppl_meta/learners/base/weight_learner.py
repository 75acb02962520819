"""The base class of the methods that adapt several particles, each a flat vector of all network weights."""

import math
from functools import partial
from typing import Annotated, Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn

from ppl_meta.acceleration.execution import Execution
from ppl_meta.calibration.outputs import Prediction
from ppl_meta.errors import IncompatibleError
from ppl_meta.inference import InnerLoop
from ppl_meta.inference.params import use_local_pyro_settings
from ppl_meta.inference.traces import estimate_elbo_terms
from ppl_meta.learners.base.core import MetaLoss
from ppl_meta.learners.base.encoding import EncodingLearner
from ppl_meta.models.weight_space import (
    MaskedLabels,
    WeightProgram,
    compute_linear_logits,
    create_particle_delta,
)
from ppl_meta.structures.episode import Episode, ImageShape, SupportImages
from ppl_meta.utils.metrics import compute_log_loss
from ppl_meta.utils.parameters import Weights
from ppl_meta.utils.random import derive_keys
from ppl_meta.utils.trees import map_tensors

PerTaskNormPolicy = Literal["support", "query"]
DrawCount = Annotated[int, Field(ge=1, le=1000)]


class ParticleState(NamedTuple):
    weights: Weights
    weight_vectors: Tensor
    """The adapted particles `[particle, task, weight]`."""
    log_mixture_weights: Tensor
    """The log-weights `[particle, task]` of the particles' predictions."""
    batch_norm_stats: Tensor | None


class TaskNetwork:
    """A learner's network on a batch of support sets, as a function of vectors `[particle, task, weight]`.

    `keys` holds random keys `[task]` in meta-training, and is None at test time.
    """

    def __init__(
        self,
        learner: "WeightSpaceLearner",
        weights: Weights,
        support: SupportImages,
        keys: Tensor | None,
        execution: Execution,
    ) -> None:
        self.learner, self.weights, self.execution = learner, weights, execution
        self.support, self.keys = support, keys
        self.labels, self.is_training = MaskedLabels.from_support(support), keys is not None
        self.derivative_order = learner.inner.order if self.is_training else 1

    def forward_support(self, vectors: Tensor, order: int = 1) -> tuple[Tensor, Tensor | None]:
        """Return the support logits under `vectors`, and the batch-norm statistics for the queries."""
        images, _, valid_mask, *_ = self.support
        logits, batch_stats = self.learner.compute_logits(
            self.weights, vectors, images, self.execution, None, valid_mask, self.keys, order
        )
        return logits, batch_stats if self.learner.backbone.policy == "support" else None

    def compute_query_log_probs(self, vectors: Tensor, images: Tensor, stats: Tensor | None) -> Tensor:
        """Return the log-probabilities `[particle, task, image, class]` of `images` under `vectors`."""
        keys = None if self.keys is None else derive_keys(self.keys, "queries")
        return self.learner.compute_logits(self.weights, vectors, images, self.execution, stats, None, keys)[
            0
        ].log_softmax(-1)

    def compute_inner_logits(self, vectors: Tensor) -> Tensor:
        """Return the support logits under `vectors`, differentiable to the order of the inner loop."""
        return self.forward_support(vectors, self.derivative_order)[0]

    def compute_cross_entropy(self, vectors: Tensor) -> Tensor:
        """Return the mean support cross-entropy `[particle, task]` under `vectors`."""
        program = WeightProgram(create_particle_delta(vectors), network=self.compute_inner_logits)
        dummy_keys = self.labels.image_counts  # a point mass uses no random numbers
        terms = estimate_elbo_terms(program, self.labels, dummy_keys, len(vectors), analytic=False)
        return -terms.log_likelihood / self.labels.image_counts

    def run_inner_loop(self, initial_vectors: Tensor) -> Tensor:
        """Run MAML's inner loop from each of `initial_vectors`, and return the adapted vectors."""

        def compute_step_loss(current: Weights, step: int) -> tuple[Tensor, None]:
            return self.compute_cross_entropy(current["vectors"]).sum(0), None

        return self.learner.inner.final(compute_step_loss, {"vectors": initial_vectors}, self.is_training)[
            "vectors"
        ]

    def compute_log_likelihood(self, logits: Tensor) -> Tensor:
        """Return the log-likelihood `[particle, task]` of the support labels under `logits`."""
        losses = compute_log_loss(logits.log_softmax(-1), self.labels.class_indices)
        return -(losses * self.labels.mask).sum(-1)


class WeightSpaceLearner(EncodingLearner[ParticleState]):
    """A learner with several particles per task. Subclasses implement `adapt_particles`.

    A particle concatenates the encoder's trainable weights and a linear classifier.
    """

    def init_components(
        self, encoder: nn.Module, policy: PerTaskNormPolicy, inner: InnerLoop, particle_count: int
    ) -> None:
        """Store the parts, and validate that `encoder` is trainable and `inner` has no unsupported option."""
        self.set_encoder(encoder, policy)
        self.inner, self.copies = inner, particle_count
        inner.require_plain(type(self).__name__)
        if self.backbone.encoder.frozen:
            raise IncompatibleError(f"{type(self).__name__} adapts its encoder, so that cannot be frozen.")

    @property
    def repeats_regions(self) -> bool:
        return self.inner.steps > 1

    def adapt_particles(self, network: TaskNetwork, keys: Tensor) -> Tensor:
        """Return the particles `[particle, task, weight]` adapted to the support sets of `network`."""
        raise NotImplementedError

    def compute_log_mixture_weights(self, log_likelihood: Tensor) -> Tensor:
        """Return log-weights `[particle, task]` given the support `log_likelihood`, by default uniform."""
        return torch.full_like(log_likelihood, -math.log(len(log_likelihood)))

    def compute_episode_loss(self, network: TaskNetwork, episode: Episode) -> tuple[Tensor, Tensor]:
        """Return the loss `[task]` of `episode`, and the queries' log-probabilities."""
        return self.compute_query_loss(network, self.adapt_particles(network, episode.keys), episode)[:2]

    def compute_query_loss(
        self, network: TaskNetwork, vectors: Tensor, episode: Episode
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Evaluate the particles `vectors` on `episode`.

        Returns:
            The weighted mean query cross-entropy `[task]`, the mixture's log-probabilities `[task, query,
            class]`, and the support log-likelihood `[particle, task]`.
        """
        logits, stats = network.forward_support(vectors)
        log_probs = network.compute_query_log_probs(vectors, episode.query, stats)
        log_likelihood = network.compute_log_likelihood(logits)
        log_mixture_weights = self.compute_log_mixture_weights(log_likelihood.detach())
        loss = (log_mixture_weights.exp() * compute_log_loss(log_probs, episode.labels).mean(-1)).sum(0)
        return loss, _compute_mixture_log_probs(log_probs, log_mixture_weights), log_likelihood

    def create_weights(self, shape: ImageShape) -> None:
        self.feature_count, self.fixed_ways = self.backbone.build(shape), self.episode_shape.ways
        named_parameters = self.backbone.named_parameters(prefix="backbone")
        self.parameter_shapes = {
            name: weight.shape for name, weight in named_parameters if weight.requires_grad
        }
        rows = torch.randn(self.fixed_ways, self.feature_count + 1) / math.sqrt(self.feature_count)
        self.classifier = nn.Parameter(rows.flatten())

    def flatten_weights(self, weights: Weights) -> list[Tensor]:
        """Return the flattened entries of `weights` that make up a particle, in order."""
        return [weights[name].flatten() for name in (*self.parameter_shapes, "classifier")]

    def get_weight_vector(self, weights: Weights) -> Tensor:
        """Return the meta-learned `weights` as one particle `[weight]`."""
        return torch.cat(self.flatten_weights(weights))

    def compute_logits(
        self,
        weights: Weights,
        vectors: Tensor,
        images: Tensor,
        execution: Execution,
        stats: Tensor | None,
        valid_mask: Tensor | None = None,
        keys: Tensor | None = None,
        order: int = 1,
    ) -> tuple[Tensor, Tensor | None]:
        """Return the logits `[particle, task, image, class]` of `images`, and their batch-norm statistics.

        The encoder treats each pair of a particle in `vectors` and a task as a separate task.
        """
        *segments, classifier = vectors.split(
            [*(shape.numel() for shape in self.parameter_shapes.values()), len(self.classifier)], -1
        )
        adapted = {
            name: segment.reshape(-1, *shape)
            for (name, shape), segment in zip(self.parameter_shapes.items(), segments, strict=True)
        }
        images, valid_mask, keys = map_tensors(
            partial(_repeat_tasks, len(vectors)), (images, valid_mask, keys)
        )
        features, batch_stats = self.backbone(
            execution,
            weights,
            images,
            adapted=adapted,
            stats=stats,
            valid_mask=valid_mask,
            keys=keys,
            order=order,
        )
        return compute_linear_logits(classifier, features.unflatten(0, vectors.shape[:2])), batch_stats

    def meta_loss(self, weights: Weights, episode: Episode, execution: Execution) -> MetaLoss:
        with use_local_pyro_settings():
            loss, log_probs = self.compute_episode_loss(
                TaskNetwork(self, weights, episode.support, episode.keys, execution), episode
            )
        return MetaLoss(loss.mean(), log_probs.detach(), {})

    def fit(
        self, weights: Weights, support: SupportImages, keys: Tensor, execution: Execution
    ) -> ParticleState:
        self.require_ways(support.slots.shape[1])
        network = TaskNetwork(self, weights, support, None, execution)
        with use_local_pyro_settings():
            vectors = self.adapt_particles(network, keys).detach()
        logits, stats = network.forward_support(vectors)
        return ParticleState(
            weights,
            vectors,
            self.compute_log_mixture_weights(network.compute_log_likelihood(logits)),
            stats,
        )

    def explain(self, state: ParticleState, images: Tensor, execution: Execution) -> Prediction:
        draws = self.compute_logits(
            state.weights, state.weight_vectors, images, execution, state.batch_norm_stats
        )[0].log_softmax(-1)
        return Prediction(_compute_mixture_log_probs(draws, state.log_mixture_weights), draws)

    def log_probs(self, state: ParticleState, images: Tensor, execution: Execution) -> Tensor:
        return self.explain(state, images, execution).log_probs

    def class_weights(self, state: ParticleState) -> Tensor:
        return state.weight_vectors[..., -len(self.classifier) :].unflatten(-1, (self.fixed_ways, -1))


def _repeat_tasks(count: int, values: Tensor) -> Tensor:
    return values.expand(count, *values.shape).flatten(0, 1)


def _compute_mixture_log_probs(log_probs: Tensor, log_mixture_weights: Tensor) -> Tensor:
    return (log_probs + log_mixture_weights[..., None, None]).logsumexp(0)


def create_initial_log_scales(learner: WeightSpaceLearner) -> nn.Parameter:
    """Create a log-scale for each weight of `learner`, drawn from Uniform(-4, -3)."""
    return nn.Parameter(torch.rand_like(learner.get_weight_vector(dict(learner.named_parameters()))) - 4)
