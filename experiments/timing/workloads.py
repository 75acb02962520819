"""The training steps that the benchmarks time."""

from dataclasses import dataclass, field, replace

import torch
from reference.plain_abpml import Recipe

from ppl_meta import Split, Training
from ppl_meta.acceleration.devices import create_training_execution
from ppl_meta.acceleration.execution import Execution
from ppl_meta.data import EpisodeSampler
from ppl_meta.data.augmentation import CropFlipJitter, ShiftFlipJitter
from ppl_meta.structures.episode import Episode
from ppl_meta.training.methods import create_learner_from_settings, get_method_settings
from ppl_meta.training.specs import merge_settings
from ppl_meta.training.step import TrainingStep

_TRAINING_CLASS_COUNT = 64  # as in mini-ImageNet


def create_random_split(
    image_shape: tuple[int, int, int], class_count: int = 20, images_per_class: int = 25
) -> Split:
    shape, generator = (class_count * images_per_class, *image_shape), torch.Generator().manual_seed(0)
    pixels = torch.randint(256, shape, dtype=torch.uint8, generator=generator)
    return Split.of_images(
        "random", pixels, tuple(map(str, range(class_count))), (images_per_class,) * class_count
    )


@dataclass(frozen=True)
class Workload:
    """A training step with the preset of `method` for `dataset` and `overrides`, on random images."""

    dataset: str
    image_shape: tuple[int, int, int]
    overrides: dict = field(default_factory=dict)
    method: str = "abpml"

    @property
    def settings(self) -> dict:
        settings = merge_settings(
            get_method_settings(self.method, self.dataset, self.overrides), self.overrides
        )
        return settings | ({"classes": _TRAINING_CLASS_COUNT} if settings.get("classes") else {})

    @property
    def training(self) -> Training:
        return Training.checked(create_learner_from_settings(self.settings)[1])

    @property
    def recipe(self) -> Recipe:
        inner = self.settings["inner"]
        return Recipe(inner["steps"], inner.get("rate", 0.0), self.settings.get("normalisation", "pooled"))

    def __str__(self) -> str:
        training, (_, image_size, _) = self.training, self.image_shape
        return (
            f"{self.method} for {self.dataset}, {image_size}×{image_size}, "
            f"{training.ways}-way {training.shots}-shot, {training.queries} queries, "
            f"T = {training.tasks}, D = {self.recipe.steps}"
        ) + f", {self.recipe.policy} statistics" * (self.method == "abpml")

    def changed(self, overrides: dict) -> "Workload":
        return replace(self, overrides=merge_settings(self.overrides, overrides))

    def limit_size(self, tasks: int, queries: int, steps: int) -> "Workload":
        """Return a copy with at most `tasks` tasks, `queries` queries per class and `steps` inner steps."""
        limits = {"tasks": min(tasks, self.training.tasks), "queries": min(queries, self.training.queries)}
        return self.changed(limits | {"inner": {"steps": min(steps, self.recipe.steps)}})

    def create_step(
        self, device: torch.device, execution: Execution, dtype: torch.dtype = torch.float32
    ) -> TrainingStep:
        training, split = self.training, create_random_split(self.image_shape, max(20, self.training.ways))
        learner = create_learner_from_settings(self.settings)[0].build(self.image_shape).to(device, dtype)
        augmentation = ShiftFlipJitter(side=split.framing.size) if training.shift else CropFlipJitter()
        split = replace(split, augmentation=augmentation if self.image_shape[0] == 3 else None)
        sampler = EpisodeSampler(split, training.episode_shape, device, dtype, augment=True)
        return TrainingStep(learner, sampler, training, execution)

    def create_execution(self, device: torch.device, mode: str, precision: str = "auto") -> Execution:
        """Create the execution for `mode`. On a GPU, "auto" blocks on compilation, unlike in training."""
        mode = "compiled" if (mode, device.type) == ("auto", "cuda") else mode
        return create_training_execution(mode, precision, self.training.iterations, device)

    @property
    def flop_count(self) -> float:
        """The floating-point operations of one step's convolutions, if they are computed directly."""
        (channels, image_size, _), training = self.image_shape, self.training
        first, *later = (
            2 * 9 * inputs * 64 * (image_size >> block) ** 2
            for block, inputs in enumerate((channels, 64, 64, 64))
        )
        first_order_flops, second_order_flops = 2 * first + 3 * sum(later), 4 * first + 9 * sum(later)
        class_flops = (
            training.shots * (self.recipe.steps * second_order_flops + first_order_flops)
            + training.queries * first_order_flops
        )
        return training.tasks * training.ways * class_flops


_GRAYSCALE_SHAPE, _RGB_SHAPE = (1, 28, 28), (3, 84, 84)
_OMNIGLOT, _MINI_IMAGENET = "omniglot", "mini-imagenet"
PAPER = [
    Workload(_OMNIGLOT, _GRAYSCALE_SHAPE, {"shots": 5}),
    Workload(_MINI_IMAGENET, _RGB_SHAPE),
    Workload(_MINI_IMAGENET, _RGB_SHAPE, {"shots": 5}),
]
E3BM = Workload(_MINI_IMAGENET, _RGB_SHAPE, method="e3bm-mtl")
RESNET12_RECIPE = Workload(_MINI_IMAGENET, _RGB_SHAPE, {"encoder": "resnet12"}, "joint-prototypes")
UNTUNED = [
    Workload(_OMNIGLOT, _GRAYSCALE_SHAPE, {"ways": 20, "queries": 5, "tasks": 4}),
    Workload(_OMNIGLOT, _GRAYSCALE_SHAPE, {"ways": 50, "queries": 5, "tasks": 2}),
    Workload("fc100", (3, 32, 32), {"ways": 3, "shots": 7, "queries": 5, "tasks": 3, "inner": {"steps": 3}}),
    Workload(_MINI_IMAGENET, (3, 128, 128), {"queries": 3, "tasks": 2, "inner": {"steps": 2}}),
    Workload(_OMNIGLOT, _GRAYSCALE_SHAPE, {"queries": 5, "tasks": 1}),
    # Disable the preset's damping, which the baselines do not implement.
    Workload(
        _MINI_IMAGENET,
        _RGB_SHAPE,
        {"tasks": 2, "inner": {"steps": 2, "damping": 0}, "normalisation": "pooled"},
    ),
    Workload(
        _MINI_IMAGENET,
        _RGB_SHAPE,
        {"queries": 4, "tasks": 2, "inner": {"steps": 2}, "normalisation": "query"},
    ),
]


def sample_first_episode(step: TrainingStep) -> Episode:
    return step.sample_episode(torch.zeros((), dtype=torch.int64, device=step.device))
