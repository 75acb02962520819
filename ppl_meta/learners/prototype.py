"""Amortized Bayesian prototype meta-learning (Sun et al. 2021), with every part swappable."""

from collections.abc import Callable
from typing import Literal, cast

import torch
from torch import Tensor, nn

from ppl_meta.acceleration.execution import Execution
from ppl_meta.calibration.outputs import Prediction
from ppl_meta.component.settings import NonNegativeFloat, PositiveFloat, SampleCount
from ppl_meta.data.test_time_views import ShiftPixels
from ppl_meta.errors import IncompatibleError, InputError
from ppl_meta.guides import AverageGuide, Guide
from ppl_meta.guides.automatic import VERSION_1_DEFAULTS
from ppl_meta.inference import InnerLoop, Objective, OuterObjective
from ppl_meta.inference.damping import DEFAULT_DAMPING
from ppl_meta.learners.adaptive import AdaptiveLearner
from ppl_meta.learners.base.adaptation import create_query_encoder
from ppl_meta.learners.base.backbone import InnerLoopNormPolicy, compute_running_mean
from ppl_meta.learners.base.combination import (
    check_guide_compatibility,
    check_head_trainable,
    is_two_covariance,
    validate_head,
)
from ppl_meta.learners.base.head import (
    LOCAL_PREFIX,
    STANDARDIZATION_PREFIX,
    Head,
    PreparedFeatures,
    SupportFeatures,
)
from ppl_meta.learners.base.head_checks import wrap_program_errors
from ppl_meta.learners.base.state import (
    HEAD_KEY_INDEX,
    AdaptationState,
    InferenceState,
    InnerLoopBatch,
    TaskState,
)
from ppl_meta.learners.defaults import fill_default_parts, is_abpml
from ppl_meta.learners.regularizer import Regularizer
from ppl_meta.models.abpml import HarmonicGuide, PrototypeProgram
from ppl_meta.models.classifiers import CosineLayer
from ppl_meta.models.embedding import GaussianEmbedding
from ppl_meta.models.encoders import Encoder, Features
from ppl_meta.models.hyperpriors import Hyperprior
from ppl_meta.models.likelihoods import Likelihood
from ppl_meta.models.losses import BatchLosses
from ppl_meta.models.priors import Prior
from ppl_meta.models.program import GuideInputShiftMessenger, Program
from ppl_meta.models.standardization import EmbeddingStandardization, estimate_standardization_stats
from ppl_meta.models.structure import ModelStructure
from ppl_meta.structures.episode import ClassCount, Episode, EpisodeShape, ImageShape
from ppl_meta.structures.gaussians import Support
from ppl_meta.utils.metrics import compute_log_loss
from ppl_meta.utils.parameters import Weights, call_with_parameters, select_by_prefix

MEAN_PERTURBATION = f"{LOCAL_PREFIX}.<nudge>"
"""The key of zeros `[task, class, latent]` added to the guide's input means. E³BM reads their gradient."""
# An image's draws with this many latent dimensions fill the evaluator's memory budget for one image.
_LATENT_DIMS_PER_MEMORY_UNIT = 16


class PrototypeLearner(AdaptiveLearner):
    """Fits latent class prototypes to each task by SVI, and meta-learns through that fit.

    With no arguments it is the method of Sun et al. 2021. An omitted part defaults to the paper's, unless the
    given parts require another.

    Args:
        encoder: The network from images to features.
        prior: Defines p(prototypes).
        guide: Defines q(prototypes).
        likelihood: Defines the distribution of the observations given the prototypes.
        program: A complete Pyro model and guide, which replaces `prior`, `guide` and `likelihood`.
        embedding: Maps an image's features to a Gaussian.
        inner: The inner loop, which adapts the network, or a guide's local parameters, to each task.
        objective: The loss of the inner loop.
        outer: The loss of meta-training.
        hyperprior: Sets each step's learning rate and ensemble weight, as in E³BM.
        normalisation: The source of the encoder's batch-norm statistics: "pooled", "support", "batch", or
            the transductive "query" or "episode".
        draws: The number of draws from the guide that a prediction averages over, if it is not analytic.
        classes: The number of training classes. If given, the meta-loss also trains an ordinary classifier.
        classification: The weight of that classifier's loss.
        standardise: Whether the embeddings' centre and variances are fitted by marginal likelihood. By
            default they are if the model is generative, does not infer their scale, and has no inner steps.
        pooled_classification: The weight of a second classifier's loss, on the spatially averaged features.
        neighbourhood: The weight of the loss of predicting each image's class from all others in the batch.
        mirror_average: Whether, at test time, an image's features are averaged with its mirror image's.
        shift_average: If nonzero, test-time features are averaged over two shifts by this many pixels.
        regulariser: Adds rotations, manifold mixup or self-distillation. It needs `classes`.
        inference_version: The version of the automatic guide's optimiser and of the Monte Carlo predictive. A
            run that was stored without one gets 1, which is slower, and keeps its predictions.
    """

    head: Head
    signal_weight_name, is_signal_updated = f"head.{MEAN_PERTURBATION}", False

    def __init__(
        self,
        encoder: nn.Module | None = None,
        prior: Prior | None = None,
        guide: Guide | None = None,
        likelihood: Likelihood | None = None,
        program: Program | None = None,
        embedding: GaussianEmbedding | None = None,
        inner: InnerLoop | None = None,
        objective: Objective | None = None,
        outer: OuterObjective | None = None,
        hyperprior: Hyperprior | None = None,
        normalisation: InnerLoopNormPolicy = "pooled",
        draws: SampleCount = 64,
        classes: ClassCount | None = None,
        classification: PositiveFloat = 1.0,
        standardise: bool | None = None,
        pooled_classification: NonNegativeFloat = 0.0,
        neighbourhood: NonNegativeFloat = 0.0,
        mirror_average: bool = False,
        shift_average: ShiftPixels = 0,
        regulariser: Regularizer | None = None,
        inference_version: Literal[1, 2] = 2,
    ) -> None:
        super().__init__()
        parts = self.settings = fill_default_parts(self.settings)
        self.init_components(parts["encoder"], normalisation, parts["inner"], parts["hyperprior"])
        program = parts["program"] or PrototypeProgram(parts["prior"], parts["guide"], parts["likelihood"])
        self.head = Head(parts["embedding"], program, parts["objective"], parts["outer"])
        self.set_inference_version(inference_version)
        self.draws, self.classes, self.classification = draws, classes, classification
        self.standardise, self.mirror_average, self.shift_average = standardise, mirror_average, shift_average
        self.batch_losses = BatchLosses(neighbourhood, pooled_classification)
        self.regulariser: Regularizer | None = parts["regulariser"]
        self.has_novelty = bool(program.likelihood and program.likelihood.models_images)  # refined by `build`
        self.keeps_own_rule, self.is_two_covariance = not is_abpml(parts), is_two_covariance(parts)
        if hyperprior and self.head.outer.query == "expected-log":
            raise IncompatibleError(
                "A hyperprior trains the ensemble's prediction, so outer.query cannot be expected-log."
            )

    def set_inference_version(self, version: int) -> None:
        """Set `inference_version`. An automatic guide that no setting describes takes its defaults."""
        program = self.head.program
        program.inference_version = self.settings["inference_version"] = version
        if version == 1 and program.automatic not in (
            self.settings["guide"],
            program.settings.get("automatic"),
        ):
            program.automatic.replace_defaults(VERSION_1_DEFAULTS)

    def create_feature_encoder(self) -> Encoder:
        return Features(self.head.embedding.rescales and not self.head.embedding.takes_raw_features)

    def take_features(self) -> None:
        super().take_features()
        self.inner.auto_damping = DEFAULT_DAMPING  # the published rates are for the published encoder

    def create_weights(self, shape: ImageShape) -> None:
        if isinstance(self.head.program, PrototypeProgram):
            check_guide_compatibility(self.head.program)
        feature_count = self.backbone.build(shape)
        self.head.embedding.grid = self.backbone.encoder.grid
        with wrap_program_errors():
            self.head.build(feature_count)
        self._configure_from_structure(self.head.program.structure)
        names = [name for name, weight in self.named_parameters() if weight.requires_grad]
        self.adapted_weight_names = self.inner.select(
            [name for name in names if name.startswith("backbone.")],
            [name for name in names if name.startswith("head.embedding.")],
            has_local=bool(self.head.local_param_names),
        )
        self.inner.build(len(self.adapted_weight_names) + len(self.head.local_param_names))
        self.build_hyperprior(self.head.embedding.latent)
        label_count = (self.classes or 0) * (self.regulariser.labels_per_class if self.regulariser else 1)
        if label_count:
            self.side_head = CosineLayer(feature_count, label_count)
        self.batch_losses.build(feature_count, self.backbone.encoder.grid, label_count)
        if self.regulariser:
            self.regulariser.build(self, shape, feature_count, self.classes)
        self.backbone.set_view_averaging(
            shape, self.is_encoder_adapted, self.mirror_average, self.shift_average
        )
        validate_head(self.head)

    def _configure_from_structure(self, structure: ModelStructure) -> None:
        head = self.head
        self.has_novelty, self.reads_unlabelled = structure.models_images, structure.reads_unlabelled
        self.side_size = head.program.side_size
        # Queries are scored in chunks, so only enumeration and a full covariance multiply a task's memory.
        if structure.discrete_sites or head.program.automatic.family == "full-rank":
            self.copies = max(1, head.embedding.latent // _LATENT_DIMS_PER_MEMORY_UNIT)
        has_fixed_scale = self.has_novelty and not self.is_two_covariance
        if self.standardise is None:
            self.standardise = has_fixed_scale and not self.inner.steps and head.embedding.rescales
        if self.standardise and not has_fixed_scale:
            raise IncompatibleError(
                "standardise needs a likelihood that models the images at a fixed scale, such as generative."
            )
        if self.standardise:
            head.standardisation = EmbeddingStandardization(head.embedding.latent)

    def check_empty_classes(self) -> None:
        program = self.head.program
        if isinstance(program, PrototypeProgram) and isinstance(program.family, HarmonicGuide | AverageGuide):
            raise InputError(
                f"{type(program.family).__name__} ignores the prior, so every class needs an image."
            )

    def trains_on(self, shape: EpisodeShape) -> None:
        super().trains_on(shape)
        if isinstance(self.head.program, PrototypeProgram):
            self.head.program.prior.trains_at(shape.shots)

    def check_trainable(self, shape: EpisodeShape) -> None:
        check_head_trainable(self.head, self.inner, bool(self.adapted_weight_names), shape.shots)

    def augment_episode(self, episode: Episode, execution: Execution) -> Episode:
        return execution(self.regulariser.rotate_classes)(episode) if self.regulariser else episode

    def init_task_weights(
        self, batch: InnerLoopBatch, get_features: Callable[[], Tensor]
    ) -> tuple[Weights, InnerLoopBatch]:
        slots, unadapted = batch.support.slots, None
        # Without inner steps, an error would otherwise appear only at the first prediction.
        self.head.validate_side_information(batch.support.side)
        if self.head.program.reads_unadapted:
            unadapted = batch.execution(self.head.embed_features)(
                select_by_prefix("head", batch.weights), get_features()
            )
        unlabelled_count = 1 if batch.support.unlabelled is None else batch.support.unlabelled.shape[1]
        offsets = self.head.create_zero_offsets(slots.shape, batch.support.images, unlabelled_count)
        if self.hyperprior:
            offsets[MEAN_PERTURBATION] = batch.support.images.new_zeros(
                *slots.shape[:2], self.head.embedding.latent
            )
        task_weights = {f"head.{name}": value for name, value in offsets.items()}
        return task_weights, batch._replace(unadapted_embeddings=unadapted)

    def compute_support_loss(self, batch: InnerLoopBatch, task: TaskState, keys: Tensor) -> Tensor:
        head, weights = self.head, self.get_head_weights(batch.weights, task)
        features = self._cast_to_convolution_dtype(task.support_features.features, batch.execution)
        support = head.embed_support(weights, task.support_features._replace(features=features))
        kl_weight = head.objective.weight_after(batch.weights["updates"])
        with (
            head.enter_program_context(weights, batch.is_training),
            GuideInputShiftMessenger(weights.get(MEAN_PERTURBATION)),
        ):
            return head.objective(head.program, support, keys, kl_weight)

    def compute_hyperprior_features(self, head_weights: Weights, features: Tensor) -> Tensor:
        return self.head.embed_features(head_weights, features).loc

    def compute_query_loss(
        self, state: AdaptationState, task: TaskState, features: Tensor, labels: Tensor, execution: Execution
    ) -> tuple[Tensor, Tensor]:
        weights = self.get_head_weights(state.weights, task) | self._compute_batch_estimates(features)
        encoded = task.support_features._replace(
            features=self._cast_to_convolution_dtype(task.support_features.features, execution)
        )
        return execution(self.head.compute_query_loss)(
            weights,
            encoded,
            self._cast_to_convolution_dtype(features, execution),
            labels,
            state.keys[HEAD_KEY_INDEX],
        )

    def _compute_batch_estimates(self, queries: Tensor) -> Weights:
        """Return the embedding's buffers as estimated from the features `queries`.

        As in batch norm, training uses batch estimates, because a running mean lags behind the encoder.
        """
        estimates = {} if self.backbone.encoder.frozen else self.head.embedding.running_estimates(queries)
        return {f"embedding.{name}": value for name, value in estimates.items()}

    def _cast_to_convolution_dtype(self, features: Tensor, execution: Execution) -> Tensor:
        """Cast `features` so that the built-in linear embedding runs on tensor cores.

        Other embeddings may not support that dtype, so their input is unchanged.
        """
        is_linear = type(self.head.embedding) is GaussianEmbedding
        return (
            features.to(execution.convolution_dtype)
            if is_linear and execution.convolution_dtype
            else features
        )

    def compute_auxiliary_loss(
        self, state: AdaptationState, queries: Tensor, episode: Episode, execution: Execution
    ) -> Tensor | float:
        if not (self.classes or self.batch_losses.neighbourhood):
            return 0.0
        features = torch.cat([state.final_task_state.support_features.features, queries], 1).flatten(0, 1)
        return execution(self._compute_classifier_losses)(state.weights, features, episode, execution)

    def compute_auxiliary_buffers(
        self, state: AdaptationState, queries: Tensor, episode: Episode, execution: Execution
    ) -> Weights:
        estimates = {
            f"head.{name}": value for name, value in self._compute_batch_estimates(queries.detach()).items()
        }
        if self.standardise:
            estimates |= self._compute_standardization_buffers(state, queries, episode, execution)
        buffers = self.regulariser.compute_next_buffers(state.weights) if self.regulariser else {}
        return buffers | {
            name: compute_running_mean(state.weights, name, value) for name, value in estimates.items()
        }

    def _compute_standardization_buffers(
        self, state: AdaptationState, queries: Tensor, episode: Episode, execution: Execution
    ) -> Weights:
        support = episode.support._replace(images=state.final_task_state.support_features.features)
        features, slots, *_ = episode._replace(support=support, query=queries).merge_support_and_queries()
        with torch.no_grad():
            weights = {
                name: value.detach()
                for name, value in self.get_head_weights(state.weights, state.final_task_state).items()
            }
            stats = execution(self.estimate_standardization)(weights, features.detach(), slots)
        return {f"head.{STANDARDIZATION_PREFIX}.{name}": value for name, value in stats.items()}

    def estimate_standardization(self, weights: Weights, features: Tensor, slots: Tensor) -> Weights:
        """Estimate the standardization from `features` grouped by `slots`, under the head's `weights`."""
        return estimate_standardization_stats(
            Support.gather(self.head.embed_unstandardized(weights, features), slots)
        )

    def _compute_classifier_losses(
        self, weights: Weights, features: Tensor, episode: Episode, execution: Execution
    ) -> Tensor:
        regularizer, loss_weights = self.regulariser, select_by_prefix("batch_losses", weights)
        labels = (
            regularizer.get_class_labels(episode) if regularizer else episode.get_global_labels()
        ).flatten()
        centered = features - features.mean(0)
        loss = call_with_parameters(
            self.batch_losses, loss_weights, True, lambda: self.batch_losses(centered, labels)
        )
        if not self.classes:
            return loss
        if regularizer:
            loss = loss + regularizer.compute_loss(
                self.backbone.encoder, self._compute_class_logits, weights, episode, features, execution
            )
        log_probs = self._compute_class_logits(weights, features).log_softmax(-1)
        return loss + self.classification * compute_log_loss(log_probs, labels).mean()

    def _compute_class_logits(self, weights: Weights, features: Tensor) -> Tensor:
        head_weights, centered = select_by_prefix("side_head", weights), features - features.mean(0)
        return call_with_parameters(self.side_head, head_weights, True, lambda: self.side_head(centered))

    def classify_queries(
        self, state: AdaptationState, task: TaskState, features: Tensor, execution: Execution, detailed: bool
    ) -> Prediction:
        weights = self.get_head_weights(state.weights, task)
        if isinstance(task.support_features, PreparedFeatures):
            return self.head.predict_from_prepared(
                weights, task.support_features.predictive, features, detailed
            )
        support = self.head.embed_support(weights, task.support_features)
        return execution(self.head.predict_queries)(
            weights, support, features, state.keys[HEAD_KEY_INDEX], self.draws, detailed
        )

    def prepared(self, state: AdaptationState) -> AdaptationState:
        if state.support is not None:  # the steps are rerun for each query set
            return state

        def prepare_task(task: TaskState) -> TaskState:
            weights = self.get_head_weights(state.weights, task)
            prepared = self.head.prepare_features(
                weights, task.support_features, state.keys[HEAD_KEY_INDEX], self.draws
            )
            return task._replace(support_features=cast(SupportFeatures, prepared))

        ensembles = tuple(
            ensemble._replace(members=tuple(map(prepare_task, ensemble.members)))
            for ensemble in state.ensembles
        )
        return state._replace(final_task_state=prepare_task(state.final_task_state), ensembles=ensembles)

    def latent(self, weights: Weights, features: Tensor) -> Tensor:
        return self.head.embed_unstandardized(select_by_prefix("head", weights), features).loc

    def get_inference_state(self, state: AdaptationState) -> InferenceState:
        """Return the inputs with which the diagnostics run the program on the adapted `state`."""
        kl_weight = float(self.head.objective.weight_after(state.weights["updates"]))
        rates = state.ensembles[0].rates if state.ensembles else None
        return InferenceState(
            self.get_head_weights(state.weights, state.final_task_state),
            state.final_task_state.support_features,
            state.inner_losses,
            kl_weight,
            rates,
        )

    def encode_queries(self, state: AdaptationState, images: Tensor) -> Tensor:
        """Return the features `[task, image, feature]` of `images` after the last step of `state`."""
        encode = create_query_encoder(self, state.weights, images, None, Execution())
        return encode(state.final_task_state).features

    def embed_support(self, state: AdaptationState) -> Support:
        """Return the embedded support sets after the last step of `state`."""
        return self.head.embed_support(
            self.get_head_weights(state.weights, state.final_task_state),
            state.final_task_state.support_features,
        )
