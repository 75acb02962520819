"""Rotations, manifold mixup and self-distillation, for the learners that classify the training classes."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ppl_meta.acceleration.execution import Execution
from ppl_meta.component.base import Part
from ppl_meta.component.settings import NonNegativeFloat, Probability
from ppl_meta.errors import IncompatibleError
from ppl_meta.models.classifiers import CosineLayer
from ppl_meta.models.encoders import Encoder, EncoderContext
from ppl_meta.structures.episode import Episode, ImageShape
from ppl_meta.utils.metrics import compute_log_loss
from ppl_meta.utils.parameters import Weights, call_with_parameters, select_by_prefix
from ppl_meta.utils.random import derive_keys, sample_uniform, split_keys

LogitFunction = Callable[[Weights, Tensor], Tensor]
"""Maps a learner's weights and features [image, feature] to logits [image, class] of the training classes."""

_ROTATION_COUNT = 4
_DISTILLATION_TEMPERATURE, _TEACHER_UPDATE_RATE = 4.0, 0.005
_ENCODER_PREFIX, _TEACHER_KEY = "backbone.encoder", "regulariser.teacher"


def _rotate_images(images: Tensor, rotations: Tensor) -> Tensor:
    """Rotate class-major `images` [task, image, channel, size, size] by `rotations` [task, class] × 90°."""
    size = images.shape[-1]
    grid = torch.arange(size * size, device=images.device).view(size, size)
    pixel_indices = torch.stack([grid.rot90(count).flatten() for count in range(_ROTATION_COUNT)])[rotations]
    pixels = images.flatten(3).unflatten(1, (rotations.shape[1], -1))
    return pixels.gather(-1, pixel_indices[:, :, None, None].expand_as(pixels)).view(images.shape)


class Regularizer(Part):
    """Regularizes an encoder that is trained with a classifier of the training classes.

    It has no effect at test time. A learner stores it as `regulariser`.

    Args:
        rotation: The probability that all images of a class in a task are rotated by 90°, 180° or 270°.
            At 0.75, the four orientations are equally likely.
        rotation_classes: Whether each rotation of a class is a separate class for the classifier.
        rotation_prediction: The weight of the loss of a classifier of each image's rotation.
        mixup: The weight of the manifold mixup loss (Verma et al. 2019), which takes a second pass over the
            support images.
        distillation: The weight of the KL divergence from the class probabilities of a moving average of
            the weights, which takes a second forward pass over all images.
    """

    kind = "regulariser"

    def __init__(
        self,
        rotation: Probability = 0.0,
        rotation_classes: bool = True,
        rotation_prediction: NonNegativeFloat = 0.0,
        mixup: NonNegativeFloat = 0.0,
        distillation: NonNegativeFloat = 0.0,
    ) -> None:
        super().__init__()
        self.rotation, self.rotation_prediction = rotation, rotation_prediction
        self.mixup, self.distillation = mixup, distillation
        self.labels_per_class = _ROTATION_COUNT if rotation and rotation_classes else 1

    def build(
        self, learner: nn.Module, shape: ImageShape, feature_count: int, class_count: int | None
    ) -> None:
        """Create the rotation classifier and the teacher, once `learner` has its other parameters.

        Args:
            learner: The owner, which has a `backbone`.
            shape: The shape of the encoder's input.
            feature_count: The size of the encoder's output.
            class_count: The number of training classes, or None if `learner` has no classifier of them.
        """
        is_frozen = learner.get_submodule(_ENCODER_PREFIX).frozen
        if not class_count or is_frozen or shape.is_feature_vector or shape.height != shape.width:
            raise IncompatibleError(
                "regulariser needs square images, a trainable encoder and a classifier, from classes=all."
            )
        self.class_count = class_count
        if self.distillation:
            parameters = dict(learner.named_parameters())
            self.teacher_shapes = {name: value.shape for name, value in parameters.items()}
            self.register_buffer("teacher", torch.zeros(sum(map(torch.numel, parameters.values()))))
        if self.rotation and self.rotation_prediction:
            self.rotation_head = CosineLayer(feature_count, _ROTATION_COUNT)

    def rotate_classes(self, episode: Episode) -> Episode:
        """Rotate random classes of `episode`, and add `class_count` to their index for each 90°."""
        if not self.rotation:
            return episode
        keys = derive_keys(episode.keys, "rotation")
        selections, angles = sample_uniform(keys, (2, episode.classes.shape[1])).unbind(1)
        rotations = (selections < self.rotation) * (1 + (angles * (_ROTATION_COUNT - 1)).long())
        return episode._replace(
            support=episode.support._replace(images=_rotate_images(episode.support.images, rotations)),
            query=_rotate_images(episode.query, rotations),
            classes=episode.classes + self.class_count * rotations,
        )

    def get_class_labels(self, episode: Episode) -> Tensor:
        """Return the classifier's targets [task, image] for `episode`, a result of `rotate_classes`."""
        return episode.get_global_labels() % (self.class_count * self.labels_per_class)

    def compute_loss(
        self,
        encoder: Encoder,
        compute_logits: LogitFunction,
        weights: Weights,
        episode: Episode,
        features: Tensor,
        execution: Execution,
    ) -> Tensor:
        """Return the weighted sum of the rotation, mixup and distillation losses.

        Args:
            encoder: The learner's encoder.
            compute_logits: The learner's classifier.
            weights: The learner's weights.
            episode: A result of `rotate_classes`.
            features: The features [task × image, feature] of each task's support images and queries.
            execution: Supplies the dtype and the kernels of the convolutions.
        """

        def classify_images(
            weights: Weights, images: Tensor, keys: Tensor | None = None, mixup_weights: Tensor | None = None
        ) -> Tensor:
            options = execution.convolution_dtype, execution.kernels
            context = EncoderContext(1, None, None, keys, *options, mixup_weights=mixup_weights)
            encoder_weights = select_by_prefix(_ENCODER_PREFIX, weights)
            encoded = call_with_parameters(
                encoder,
                {name: value[None] for name, value in encoder_weights.items()},
                keys is not None,
                lambda: encoder(context.apply_mixup(images, 0)[None], context),
            )
            return compute_logits(weights, encoded[0])

        loss = features.new_zeros(())
        if self.rotation and self.rotation_prediction:
            logits = call_with_parameters(
                self.rotation_head,
                select_by_prefix("regulariser.rotation_head", weights),
                True,
                lambda: self.rotation_head(features - features.mean(0)),
            )
            rotations = episode.get_global_labels().flatten() // self.class_count
            loss = self.rotation_prediction * compute_log_loss(logits.log_softmax(-1), rotations).mean()
        if self.mixup:
            # In shot-major order, the previous image, which is the mixup partner, has another class.
            ways, support_count = episode.classes.shape[1], episode.support.images.shape[1]
            images, labels = (
                values.unflatten(1, (ways, -1)).transpose(1, 2).flatten(0, 2)
                for values in (episode.support.images, self.get_class_labels(episode)[:, :support_count])
            )
            key = derive_keys(episode.keys[0], "mixup")
            keys = split_keys(key, (1, len(images)))
            partner_weights = sample_uniform(keys[0], (3,)).sort().values[:, 1].to(features)  # Beta(2, 2)
            layer_indices = torch.arange(encoder.mixup_layer_count, device=key.device)[:, None]
            mixup_weights = partner_weights * (layer_indices == key % encoder.mixup_layer_count)
            log_probs = classify_images(weights, images, keys, mixup_weights).log_softmax(-1)
            losses = compute_log_loss(log_probs, labels), compute_log_loss(log_probs, labels.roll(1))
            loss = loss + self.mixup * torch.lerp(*losses, partner_weights).mean()
        if self.distillation:
            images = episode.merge_support_and_queries().images.flatten(0, 1)
            teacher_weights = {name: value.detach() for name, value in weights.items()}
            teacher_logits = classify_images(teacher_weights | self._unflatten_teacher(weights), images)
            student, teacher = (
                (logits / _DISTILLATION_TEMPERATURE).log_softmax(-1)
                for logits in (compute_logits(weights, features), teacher_logits)
            )
            divergence = F.kl_div(student, teacher, reduction="batchmean", log_target=True)
            loss = loss + self.distillation * _DISTILLATION_TEMPERATURE**2 * divergence
        return loss

    def _unflatten_teacher(self, weights: Weights) -> Weights:
        shapes = self.teacher_shapes
        chunks = weights[_TEACHER_KEY].split([shape.numel() for shape in shapes.values()])
        return {name: chunk.view(shapes[name]) for name, chunk in zip(shapes, chunks, strict=True)}

    def compute_next_buffers(self, weights: Weights) -> Weights:
        """Return the teacher after an update with `weights`. It is a cumulative mean in the first updates."""
        if not self.distillation:
            return {}
        student = torch.cat([weights[name].detach().flatten() for name in self.teacher_shapes])
        rate = (weights["updates"] + 1).reciprocal().clamp(min=_TEACHER_UPDATE_RATE)
        return {_TEACHER_KEY: torch.lerp(weights[_TEACHER_KEY], student, rate)}
