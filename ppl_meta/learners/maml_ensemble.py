"""An ensemble of independent MAML models, as a control for E³BM."""

from typing import Annotated, NamedTuple, cast

import torch
from pydantic import Field
from torch import Tensor, nn

from ppl_meta.acceleration.execution import Execution
from ppl_meta.calibration.outputs import EncoderState, Prediction
from ppl_meta.errors import IncompatibleError
from ppl_meta.inference import InnerLoop
from ppl_meta.learners.base.backbone import NormalizationPolicy
from ppl_meta.learners.base.core import MetaLoss
from ppl_meta.learners.base.learner import Learner
from ppl_meta.learners.base.state import AdaptationState
from ppl_meta.learners.maml import Maml
from ppl_meta.models.likelihoods.base import logmeanexp_over_draws
from ppl_meta.structures.episode import Episode, EpisodeShape, ImageShape, SupportImages
from ppl_meta.utils.parameters import Weights, select_by_prefix


class MamlEnsembleState(NamedTuple):
    weights: Weights
    member_states: tuple[AdaptationState, ...]


class MamlEnsemble(Learner[MamlEnsembleState]):
    """Averages the probabilities of MAML models that are initialized, trained and adapted independently.

    It is the control for E³BM's ensemble. MAML is by Finn et al. 2017, <https://arxiv.org/abs/1703.03400>.

    Args:
        encoder: The network that is copied for each member. By default, that of `Maml`.
        inner: Each member's inner loop, as for `Maml`.
        normalisation: The source of the batch-norm statistics: "support", "batch", "pooled", or "query",
            which is transductive.
        size: The number of members.
    """

    def __init__(
        self,
        encoder: nn.Module | None = None,
        inner: InnerLoop | None = None,
        normalisation: NormalizationPolicy = "support",
        size: Annotated[int, Field(ge=2, le=100)] = 5,
    ) -> None:
        super().__init__()
        self.members = nn.ModuleList(Maml(encoder, inner, None, normalisation) for _ in range(size))
        self.settings |= {name: self._template_member.settings[name] for name in ("encoder", "inner")}
        self.framing = self._template_member.framing
        if self._template_member.frozen_encoder is not None:
            raise IncompatibleError("With a frozen encoder the members would barely differ. Use maml.")

    @property
    def _template_member(self) -> Maml:
        """The member that runs every member's weights, so that all share its compiled regions."""
        return cast(Maml, self.members[0])

    def _split_member_weights(self, weights: Weights) -> list[Weights]:
        return [
            select_by_prefix(f"members.{index}", weights) | {"updates": weights["updates"]}
            for index in range(len(self.members))
        ]

    @property
    def transductive(self) -> bool:
        return self._template_member.transductive

    @property
    def repeats_regions(self) -> bool:
        return True

    def take_features(self) -> None:
        for member in cast(list[Maml], self.members):
            member.take_features()
        self.settings["encoder"] = self._template_member.settings["encoder"]

    def create_weights(self, shape: ImageShape) -> None:
        for member in cast(list[Maml], self.members):
            member.episode_shape = self.episode_shape
            member.create_weights(shape)

    def check_trainable(self, shape: EpisodeShape) -> None:
        self._template_member.check_trainable(shape)

    def meta_loss(self, weights: Weights, episode: Episode, execution: Execution) -> MetaLoss:
        losses, log_probs, buffers, _ = zip(
            *(
                self._template_member.meta_loss(member_weights, episode, execution)
                for member_weights in self._split_member_weights(weights)
            ),
            strict=True,
        )
        named_buffers = {
            f"members.{index}.{name}": value
            for index, member_buffers in enumerate(buffers)
            for name, value in member_buffers.items()
        }
        return MetaLoss(
            torch.stack(losses).mean(), logmeanexp_over_draws(torch.stack(log_probs)), named_buffers
        )

    def fit(
        self, weights: Weights, support: SupportImages, keys: Tensor, execution: Execution
    ) -> MamlEnsembleState:
        return MamlEnsembleState(
            weights,
            tuple(
                self._template_member.fit(member_weights, support, keys, execution)
                for member_weights in self._split_member_weights(weights)
            ),
        )

    def view(
        self, weights: Weights, support: SupportImages, execution: Execution
    ) -> tuple[EncoderState, SupportImages]:
        return self._template_member.view(self._split_member_weights(weights)[0], support, execution)

    def viewed(self, weights: Weights, view: EncoderState, images: Tensor, execution: Execution) -> Tensor:
        return self._template_member.viewed(self._split_member_weights(weights)[0], view, images, execution)

    def explain(self, state: MamlEnsembleState, images: Tensor, execution: Execution) -> Prediction:
        draws = torch.stack(
            [
                self._template_member.log_probs(member_state, images, execution)
                for member_state in state.member_states
            ]
        )
        return Prediction(logmeanexp_over_draws(draws), draws)

    def log_probs(self, state: MamlEnsembleState, images: Tensor, execution: Execution) -> Tensor:
        return self.explain(state, images, execution).log_probs
