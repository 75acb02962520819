"""A mixture of MAML initializations (Jerfel et al. 2019)."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from ppl_meta.acceleration.execution import Execution
from ppl_meta.calibration.outputs import Prediction
from ppl_meta.component.settings import PositiveFloat
from ppl_meta.inference import InnerLoop
from ppl_meta.learners.base.weight_learner import (
    ParticleState,
    PerTaskNormPolicy,
    TaskNetwork,
    WeightSpaceLearner,
)
from ppl_meta.learners.presets import maml
from ppl_meta.models.encoders import NarrowConv4
from ppl_meta.structures.episode import ImageShape
from ppl_meta.utils.parameters import get_weights


class MetaMixture(WeightSpaceLearner):
    """Adapts several initializations as in MAML, and weights them by their posterior given the support set.

    Jerfel et al. 2019, <https://arxiv.org/abs/1812.06080>. It is built for one number of ways.

    Args:
        encoder: The network, with separate weights in each component. By default, that of `Maml`.
        inner: Each component's inner loop. By default, that of `Maml`.
        normalisation: The source of the queries' batch-norm statistics: "support", or "query", which is
            transductive.
        components: The number of initializations.
        temperature: The divisor of the components' log-likelihoods. A higher value gives more even weights.
    """

    def __init__(
        self,
        encoder: nn.Module | None = None,
        inner: InnerLoop | None = None,
        normalisation: PerTaskNormPolicy = "support",
        components: Annotated[int, Field(ge=1, le=100)] = 5,
        temperature: PositiveFloat = 1.0,
    ) -> None:
        super().__init__()
        self.init_components(
            self.resolve_subpart("encoder", encoder, NarrowConv4(filter_scale=maml.XAVIER_FILTER_SCALE)),
            normalisation,
            self.resolve_subpart("inner", inner, InnerLoop(**maml.get_inner_loop_settings())),
            components,
        )
        self.temperature = temperature

    def create_weights(self, shape: ImageShape) -> None:
        super().create_weights(shape)
        # Shuffling each tensor's entries gives another sample from its initial distribution.
        layers = [layer.detach() for layer in self.flatten_weights(get_weights(self))]
        initial_vectors = [
            torch.cat([layer[torch.randperm(len(layer))] for layer in layers]) for _ in range(self.copies)
        ]
        self.others = nn.Parameter(torch.stack(initial_vectors)[1:].clone())

    def adapt_particles(self, network: TaskNetwork, keys: Tensor) -> Tensor:
        initial_vectors = torch.cat(
            [self.get_weight_vector(network.weights)[None], network.weights["others"]]
        )
        return network.run_inner_loop(initial_vectors[:, None].expand(-1, len(keys), -1))

    def compute_log_mixture_weights(self, log_likelihood: Tensor) -> Tensor:
        return (log_likelihood / self.temperature).log_softmax(0)

    def explain(self, state: ParticleState, images: Tensor, execution: Execution) -> Prediction:
        """Classify `images`. The result has no `draws`, because the components have unequal weights."""
        return super().explain(state, images, execution)._replace(draws=None)

    def class_weights(self, state: ParticleState) -> Tensor:
        """Return the classifier `[1, task, class, feature]` of each task's most probable component."""
        best_indices = state.log_mixture_weights.argmax(0)[None, :, None, None]
        return super().class_weights(state).take_along_dim(best_indices, 0)
