"""An encoder with a batch-normalization policy, which a learner stores as `backbone`."""

from dataclasses import replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ppl_meta.acceleration.execution import Execution
from ppl_meta.data.test_time_views import create_test_time_views
from ppl_meta.errors import IncompatibleError
from ppl_meta.models.encoders import Encoder, EncoderContext
from ppl_meta.structures.episode import ImageShape, InputKind, SupportImages
from ppl_meta.utils.memory import get_support_chunk_size
from ppl_meta.utils.parameters import Weights, call_with_parameters, select_by_prefix
from ppl_meta.utils.random import split_keys

NormalizationPolicy = Literal["pooled", "support", "query", "batch"]
InnerLoopNormPolicy = Literal["pooled", "support", "query", "batch", "episode"]
"""The policies of a learner that can rerun its inner loop for each query set."""

RUNNING_STATS_MOMENTUM = 0.05
_ENCODER_PREFIX, _RUNNING_STATS_KEY = "backbone.encoder", "backbone.running_moments"


def compute_running_mean(weights: Weights, name: str, batch_stats: Tensor) -> Tensor:
    """Return the running mean `weights[name]`, updated with `batch_stats`.

    The first updates use a cumulative average, because a fixed momentum would keep the initial value too
    long.
    """
    return torch.lerp(
        weights[name], batch_stats, (weights["updates"] + 1).reciprocal().clamp(min=RUNNING_STATS_MOMENTUM)
    )


class EncoderOutput(NamedTuple):
    features: Tensor
    """The features `[task, image, feature]`."""
    batch_stats: Tensor | None
    """The batch-norm statistics `[task or 1, 2, channel]`, or None if they were passed in."""


class Backbone(nn.Module):
    """Runs an encoder functionally, with the batch-norm statistics that `policy` selects.

    - "pooled": in training, those of all support images of the batch under the meta-learned weights; at
      test time, their running mean.
    - "support": those of each task's support images.
    - "query": the support set and the query set each use their own. This is transductive.
    - "episode": those of each task's support set and queries together. This is transductive.
    - "batch": ordinary batch norm. As "pooled", except that in training the queries pool their own.

    A frozen encoder always uses its running statistics.
    """

    running_moments: Tensor

    def __init__(self, encoder: Encoder, policy: InnerLoopNormPolicy) -> None:
        super().__init__()
        self.encoder, self.policy = encoder, policy
        self.view_averaging: tuple[bool, int] = False, 0

    def build(self, shape: ImageShape) -> int:
        """Create the encoder's weights for inputs of `shape`, and return the number of features."""
        if self.encoder.takes_features not in (None, shape.is_feature_vector):
            advice = "features or mlp" if shape.is_feature_vector else "one for images, such as conv4"
            raise IncompatibleError(
                f"The encoder {type(self.encoder).__name__} cannot take {shape.description}. Use {advice}."
            )
        feature_count, stats = self.encoder.build(shape)
        if self.has_running_stats:
            self.register_buffer("running_moments", stats)
        return feature_count

    def set_view_averaging(self, shape: ImageShape, is_adapted: bool, mirror: bool, shift: int) -> None:
        """Enable test-time averaging of features over the `mirror` image and shifts of `shift` pixels."""
        if (mirror or shift) and (shape.is_feature_vector or is_adapted or not self.has_running_stats):
            raise IncompatibleError(
                f"{'mirror' if mirror else 'shift'}_average needs images, an encoder that no inner step "
                "adapts, and running batch-norm statistics."
            )
        self.view_averaging = mirror, shift

    def forward(
        self,
        execution: Execution,
        weights: Weights,
        images: Tensor,
        *,
        adapted: Weights | None = None,
        stats: Tensor | None = None,
        valid_mask: Tensor | None = None,
        keys: Tensor | None = None,
        pool: bool = False,
        prepared_inputs: Any = None,
        order: int = 1,
    ) -> EncoderOutput:
        """Encode a batch of tasks. Inputs that are already features are returned unchanged.

        Args:
            execution: Runs regions eagerly or compiled.
            weights: The learner's weights.
            images: The inputs `[task, image, ...]`.
            adapted: Per-task weights that override `weights`.
            stats: The batch-norm statistics `[task or 1, 2, channel]`. If None, they are computed from
                `images`.
            valid_mask: A mask `[task, image]` that is False at padding.
            keys: Random keys `[task]`, which enable training behaviour such as dropout.
            pool: Whether to compute the statistics over the whole batch instead of per task.
            prepared_inputs: The result of `prepare_support` for `images`.
            order: The number of times that the result is differentiated.
        """
        if InputKind.from_batch(images) is InputKind.ENCODED:
            return EncoderOutput(images, images.new_zeros(1, 2, 0))
        adapted = select_by_prefix(_ENCODER_PREFIX, adapted or {})
        shared = {
            name: value
            for name, value in select_by_prefix(_ENCODER_PREFIX, weights).items()
            if name not in adapted
        }
        merge_tasks = not adapted and (pool if stats is None else len(stats) == 1)
        options = merge_tasks, execution.convolution_dtype, execution.kernels

        def encode_chunk(chunk: Tensor) -> EncoderOutput:
            return execution(self.encode_images, order=order)(
                shared, adapted, chunk, stats, valid_mask, keys, prepared_inputs, *options
            )

        chunk_size = get_support_chunk_size(images)
        if keys is not None or stats is None or images.shape[1] <= chunk_size:
            return encode_chunk(images)
        # Images are independent under fixed statistics, so a large set can be checkpointed in chunks.
        valid_mask = prepared_inputs = None
        chunks = [
            checkpoint(encode_chunk, chunk, use_reentrant=False).features
            for chunk in images.split(chunk_size, 1)
        ]
        return EncoderOutput(torch.cat(chunks, 1), None)

    def prepare_support(
        self, execution: Execution, weights: Weights, support: SupportImages, stats: Tensor | None
    ) -> Any:
        """Precompute the part of encoding `support` that is independent of the adapted weights."""
        images, _, valid_mask, *_ = support
        if stats is not None and images.shape[1] > get_support_chunk_size(images):
            return None  # `forward` may split the set into chunks
        context = EncoderContext(
            len(images), stats, valid_mask, None, execution.convolution_dtype, execution.kernels
        )
        encoder_weights = select_by_prefix(_ENCODER_PREFIX, weights)
        return call_with_parameters(
            self.encoder, encoder_weights, False, lambda: self.encoder.prepare(images, context)
        )

    @property
    def uses_episode_stats(self) -> bool:
        """Whether the batch-norm statistics of a support pass include the queries."""
        return self.policy == "episode" and not self.encoder.frozen

    def append_queries(self, support: SupportImages, query: Tensor | None) -> SupportImages:
        """Return the input of a support pass: `support`, followed by `query` if `uses_episode_stats`."""
        if query is None or not self.uses_episode_stats:
            return support
        valid_mask = support.valid_mask
        return support._replace(
            images=torch.cat([support.images, query], 1),
            valid_mask=None if valid_mask is None else F.pad(valid_mask, (0, query.shape[1]), value=True),
        )

    def select_query_stats(
        self, fixed_stats: Tensor | None, batch_stats: Tensor | None, training: bool
    ) -> Tensor | None:
        """Return the statistics for the queries, or None if they use their own.

        `fixed_stats` and `batch_stats` are the input and the output of the support pass.
        """
        if training and self.policy == "batch" and not self.encoder.frozen:
            return None
        return batch_stats if fixed_stats is None and self.policy in ("support", "episode") else fixed_stats

    def encode_with_running_stats(self, execution: Execution, weights: Weights, images: Tensor) -> Tensor:
        """Return the features `[task, image, feature]` of `images` under the running statistics."""
        return self(execution, weights, images, stats=weights[_RUNNING_STATS_KEY]).features

    def encode_support(self, execution: Execution, weights: Weights, support: SupportImages) -> SupportImages:
        """Return `support` encoded under the running statistics, or unchanged if there are none."""
        return (
            support._replace(images=self.encode_with_running_stats(execution, weights, support.images))
            if _RUNNING_STATS_KEY in weights
            else support
        )

    @property
    def has_running_stats(self) -> bool:
        return self.policy in ("pooled", "batch") or self.encoder.frozen

    def get_layer_weight_names(self) -> list[list[str]]:
        """Return the names of the kernel and any bias of each convolution or linear layer."""
        weights = dict(self.named_parameters(prefix="backbone"))
        kernels = [name for name, weight in weights.items() if weight.dim() > 1]
        return [[name, *({name.rpartition(".")[0] + ".bias"} & weights.keys())] for name in kernels]

    def compute_next_buffers(self, weights: Weights, batch_stats: Tensor | None) -> Weights:
        """Return the running statistics after an update with `batch_stats`."""
        if batch_stats is None or self.encoder.frozen:
            return {}
        return {
            _RUNNING_STATS_KEY: compute_running_mean(
                weights, _RUNNING_STATS_KEY, batch_stats.detach().mean(0, keepdim=True)
            )
        }

    def encode_images(
        self,
        shared: Weights,
        adapted: Weights,
        images: Tensor,
        stats: Tensor | None,
        valid_mask: Tensor | None,
        keys: Tensor | None,
        prepared_inputs: Any,
        merge_tasks: bool,
        dtype: torch.dtype | None,
        kernels: bool,
    ) -> EncoderOutput:
        """Encode `images` under the `shared` and per-task `adapted` weights, as one region."""
        batch_shape = images.shape[:2]
        keys = None if keys is None else split_keys(keys, batch_shape[1:])
        if merge_tasks:  # the tasks share all weights and statistics
            images = images.flatten(0, 1)[None]
            valid_mask, keys = (
                value if value is None else value.reshape(1, -1) for value in (valid_mask, keys)
            )
        task_count = len(images)
        weights = {name: value.expand(task_count, *value.shape) for name, value in shared.items()} | adapted
        task_stats = None if stats is None else stats.expand(task_count, -1, -1)
        context = EncoderContext(task_count, task_stats, valid_mask, keys, dtype, kernels, prepared_inputs)

        def encode_view(view: Tensor, context: EncoderContext) -> Tensor:
            return call_with_parameters(
                self.encoder, weights, keys is not None, lambda: self.encoder(view, context)
            )

        if any(self.view_averaging) and keys is None:
            view_features = [
                encode_view(view, replace(context, prepared_inputs=None, layer_stats=[]))
                for view in create_test_time_views(images, *self.view_averaging)
            ]
            features = torch.stack(view_features).mean(0)
        else:
            features = encode_view(images, context)
        batch_stats = (
            torch.cat([features.new_zeros(task_count, 2, 0), *context.layer_stats], -1)
            if task_stats is None
            else None
        )
        return EncoderOutput(features.reshape(*batch_shape, -1), batch_stats)


class SupportEncoder:
    """Encodes one batch of support sets under the meta-learned weights, lazily and at most once.

    `keys` holds random keys `[task]` in meta-training, and is None at test time. `query` is read only under
    the "episode" policy.
    """

    def __init__(
        self,
        backbone: Backbone,
        execution: Execution,
        weights: Weights,
        support: SupportImages,
        keys: Tensor | None,
        query: Tensor | None = None,
    ) -> None:
        self.backbone, self.execution, self.weights = backbone, execution, weights
        self.support, self.keys, self.inputs = support, keys, backbone.append_queries(support, query)
        self.is_pooling = _RUNNING_STATS_KEY in weights and keys is not None and not backbone.encoder.frozen
        self.pooled_stats = self.unadapted_output.batch_stats if self.is_pooling else None
        self.fixed_stats = self.pooled_stats if self.is_pooling else weights.get(_RUNNING_STATS_KEY)

    @cached_property
    def unadapted_output(self) -> EncoderOutput:
        features, batch_stats = self.backbone(
            self.execution,
            self.weights,
            self.inputs.images,
            stats=None if self.is_pooling else self.weights.get(_RUNNING_STATS_KEY),
            valid_mask=self.inputs.valid_mask,
            keys=self.keys,
            pool=self.is_pooling,
        )
        return EncoderOutput(features[:, : self.support.images.shape[1]], batch_stats)

    @property
    def encoded_support(self) -> SupportImages:
        """The support sets, with features as their `images`."""
        return self.support._replace(images=self.unadapted_output.features)

    @property
    def query_stats(self) -> Tensor | None:
        """The batch-norm statistics for the queries, or None if they use their own."""
        batch_stats = self.unadapted_output.batch_stats
        return self.backbone.select_query_stats(self.fixed_stats, batch_stats, self.keys is not None)
