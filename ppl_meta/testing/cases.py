"""The self-test cases: downsized natural-image presets, with synthetic images and features."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import nn
from torch.distributions import Distribution

from ppl_meta.data import EpisodeSampler, Split
from ppl_meta.data.augmentation import CropFlipJitter, ShiftFlipJitter
from ppl_meta.data.features import dataset_from_features
from ppl_meta.errors import create_unknown_name_error
from ppl_meta.learners.base.learner import Learner
from ppl_meta.learners.presets.features import FEATURE_DATASET_NAME
from ppl_meta.learners.presets.settings import TWO_COVARIANCE
from ppl_meta.models.priors import Prior
from ppl_meta.registry import available, resolve_builtin
from ppl_meta.structures.gaussians import Support
from ppl_meta.training.config import Training
from ppl_meta.training.methods import create_learner_from_settings, get_method_settings
from ppl_meta.training.preparation import add_shot_and_label_variation
from ppl_meta.training.specs import merge_settings
from ppl_meta.utils.random import create_root_key, sample_normal, sample_uniform

_CLASS_COUNT, _IMAGES_PER_CLASS = 8, 24
_SMALL_SETTINGS = {"ways": 3, "shots": 2, "queries": 2, "tasks": 2, "precision": "float32"}
_MAX_INNER_STEPS = 2
# Compilation dominates on a GPU. These cover both precisions, both compilers and second-order gradients.
_DEFAULT_GPU_CASES = (
    "abpml at full size",
    "maml",
    "bayes-prototypes",
    "joint-prototypes",
    "protonet",
    TWO_COVARIANCE,
)


class LaplacePrior(Prior):
    """An example of a user-defined part."""

    def build(self, latent: int) -> None:
        self.log_scale = nn.Parameter(torch.zeros(latent))

    def forward(self, support: Support) -> Distribution:
        return dist.Laplace(torch.zeros_like(self.log_scale), self.log_scale.exp()).to_event(1)


def pair_model(support: Support) -> None:
    center = pyro.param("centre", torch.zeros_like(support.loc[0, 0, 0]))
    with pyro.plate("tasks", support.tasks, dim=-2), pyro.plate("classes", support.ways, dim=-1):
        prototypes = pyro.sample("prototypes", dist.Normal(center, torch.ones_like(center)).to_event(1))
        loc, var = support.product()
        pyro.sample("means", dist.Normal(prototypes, var.sqrt()).to_event(1), obs=loc)


def pair_guide(support: Support) -> None:
    loc, var = support.product()
    with pyro.plate("tasks", support.tasks, dim=-2), pyro.plate("classes", support.ways, dim=-1):
        pyro.sample("prototypes", dist.Normal(pyro.param("loc", loc, event_dim=1), var.sqrt()).to_event(1))


@dataclass(frozen=True)
class SelftestCase:
    """A method with setting overrides, and the kind of synthetic data that it trains on."""

    method: str
    overrides: Mapping[str, Any] = field(default_factory=dict)
    is_full_size: bool = False
    is_streamed: bool = False
    feature_count: int = 0
    """If nonzero, the data are feature vectors of this size instead of images."""

    def build_learner(self, device: torch.device, execution: str) -> tuple[Learner, Training]:
        """Return the learner, built on `device`, and its training settings for the mode `execution`."""
        changes = ({} if self.is_full_size else _SMALL_SETTINGS) | dict(self.overrides)
        dataset = FEATURE_DATASET_NAME if self.feature_count else "mini-imagenet"
        settings = merge_settings(get_method_settings(self.method, dataset, changes), changes)
        if "classes" in settings:
            settings["classes"] = _CLASS_COUNT
        if not self.is_full_size:
            if settings.get("inner", {}).get("steps", 0) > _MAX_INNER_STEPS:
                settings = merge_settings(settings, {"inner": {"steps": _MAX_INNER_STEPS}})
            if settings.get("name") in ("mtl", "sib"):
                settings = merge_settings(settings, {"encoder": {"width": 40}})
        if execution == "auto":
            execution = settings.get("execution", "compiled") if device.type == "cuda" else "eager"
        learner, training = create_learner_from_settings(settings | {"execution": execution})
        learner.build(self._generate_split().image_shape, 0, training.get("ways", 5))
        return learner.to(device), Training.checked(training)

    def _generate_split(self) -> Split:
        side, key = 84 if self.is_full_size else 36, create_root_key(0, "selftest", torch.device("cpu"))
        if self.feature_count:
            labels = torch.arange(2 * _CLASS_COUNT).repeat_interleave(_IMAGES_PER_CLASS)  # some are held out
            prototypes = sample_normal(key, (2 * _CLASS_COUNT, self.feature_count))
            features = 0.5 * prototypes[labels] + sample_normal(key + 1, (len(labels), self.feature_count))
            return dataset_from_features(features, labels).train
        class_patterns = (
            sample_uniform(key, (_CLASS_COUNT, 1, 3, 6, 6))
            .repeat_interleave(side // 6, 3)
            .repeat_interleave(side // 6, 4)
        )
        images = 128 * class_patterns + 127 * sample_uniform(
            key + 1, (_CLASS_COUNT, _IMAGES_PER_CLASS, 3, side, side)
        )
        names = tuple(map(str, range(_CLASS_COUNT)))
        split = Split.of_images(
            "train", images.flatten(0, 1).byte(), names, (_IMAGES_PER_CLASS,) * _CLASS_COUNT
        )
        return replace(split, augmentation=CropFlipJitter(), side=sample_uniform(key + 2, (_CLASS_COUNT, 8)))

    def create_sampler(self, learner: Learner, training: Training, is_accelerated: bool) -> EpisodeSampler:
        """Return the episode sampler. A streamed case keeps its images on the host if `is_accelerated`."""
        split = self._generate_split()
        if training.shift:
            split = replace(split, augmentation=ShiftFlipJitter(side=split.framing.size))
        sampler = EpisodeSampler(split, training.episode_shape, learner.updates.device, augment=True)
        sampler = add_shot_and_label_variation(sampler, training).with_unlabelled(training.unlabelled)
        if self.is_streamed and is_accelerated:
            sampler.is_on_device = False
            sampler.values, sampler.aspect_ratios = sampler.values.cpu(), sampler.aspect_ratios.cpu()
        return sampler


def _create_variant_case(**parts: Any) -> SelftestCase:
    """Create a case with `parts` that adapts only the head, so all variants share one compiled encoder."""
    return SelftestCase("bayes-prototypes", parts | {"inner": {"steps": 2, "rate": 0.01, "adapt": "head"}})


def _create_automatic_guide_case(**parts: Any) -> SelftestCase:
    return SelftestCase(
        "bayes-prototypes", {"guide": {"name": "automatic", "steps": _MAX_INNER_STEPS}} | parts
    )


def create_selftest_cases(device: torch.device) -> dict[str, SelftestCase]:
    """Return all cases for `device` by name. They cover each built-in method and part."""
    names, module_prefix = available(), f"{__name__}:"
    cases = {method: SelftestCase(method) for method in names["methods"]}
    # Rounding flips some pooling and ReLU decisions, and inner steps amplify each flip. At the preset's size
    # that moves the gradient by over 2% in many updates, so this case has a tenth of the decisions.
    cases["meta-mixture"] = SelftestCase("meta-mixture", {"components": 2, "encoder": {"width": 8}})
    # The rank is below the number of features, so that the whitening also maps the orthogonal complement.
    whitened = {"embedding": {"name": "whitened", "rank": 32}}
    cases[TWO_COVARIANCE] = SelftestCase("joint-prototypes", whitened, feature_count=48)
    # The two-covariance prior, guide and likelihood work only with each other.
    names = {kind: [name for name in names[kind] if name != TWO_COVARIANCE] for kind in names}
    for prior in names["priors"]:
        guide, likelihood = (
            ("conjugate", "class-covariance") if "wishart" in prior else ("attention", "generative")
        )
        cases[f"prior {prior}"] = _create_variant_case(prior=prior, guide=guide, likelihood=likelihood)
    cases |= {f"guide {guide}": _create_variant_case(guide=guide) for guide in names["guides"]}
    cases["guide automatic"] = _create_automatic_guide_case()
    cases["prior horseshoe"] = _create_automatic_guide_case(prior="horseshoe", guide="conjugate")
    for likelihood in names["likelihoods"]:
        if resolve_builtin("likelihood", likelihood).partners.get("guide") == "automatic":
            cases[f"likelihood {likelihood}"] = _create_automatic_guide_case(
                likelihood=likelihood, unlabelled=int(likelihood == "semi-supervised")
            )
    cases["Pyro model"] = _create_automatic_guide_case(
        program={"model": module_prefix + "pair_model"}, guide=None
    )
    cases["user's prior"] = _create_variant_case(prior=module_prefix + "LaplacePrior", guide="attention")
    pair = {"name": "pair", "model": module_prefix + "pair_model", "guide": module_prefix + "pair_guide"}
    cases["Pyro pair"] = _create_variant_case(program=pair, prior=None, guide=None, likelihood=None)
    cases["episode statistics"] = SelftestCase("abpml", {"normalisation": "episode"})
    cases["streamed split"] = SelftestCase("protonet", is_streamed=True)
    if device.type != "cuda":
        return cases
    # Compiler bugs depend on sizes and precision. This case is the slowest, so it starts first.
    full_size = SelftestCase("abpml", {"shots": 5, "execution": "background"}, is_full_size=True)
    return {"abpml at full size": full_size} | cases


def select_cases(device: torch.device, names: Sequence[str], all_cases: bool) -> dict[str, SelftestCase]:
    """Return the cases in `names`. If it is empty, return every case or the default subset for `device`."""
    cases = create_selftest_cases(device)
    for name in names:
        if name not in cases:
            raise create_unknown_name_error("case", name, cases)
    defaults = _DEFAULT_GPU_CASES if device.type == "cuda" and not all_cases else cases
    return {name: cases[name] for name in names or defaults}
