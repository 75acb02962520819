"""The structure of a Pyro program, which is inferred once by running it on example tasks."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

AxisKind = Literal["class", "shot", "image", "unlabelled", "fixed"]
"""What a batch dimension indexes. An "image" axis has the shots of all classes, in class-major order."""
PredictiveStrategy = Literal["closed form", "padding", "alone"]
"""How queries are scored: by the likelihood's closed form, or by the model (see `inference.queries`)."""


@dataclass(frozen=True)
class ModelStructure:
    """The sites of a program, their dimensions, and the inference strategies that apply to them."""

    task_dim: int = -2
    """The dimension of the task plate. Particles are to its left, and enumerated values left of those."""
    site_axes: Mapping[str, tuple[AxisKind, ...]] = field(default_factory=dict)
    """For each of the model's sites, its batch dimensions right of the task plate."""
    latent_sites: tuple[str, ...] = ()
    """The names of the latent sites, in the model's execution order."""
    discrete_sites: frozenset[str] = frozenset()
    """The latents that are summed out."""
    shared_sites: frozenset[str] = frozenset()
    """The sites outside the task plate."""
    location_sites: frozenset[str] = frozenset()
    """The latents that are the location of a class's images."""
    autoguide_sites: frozenset[str] = frozenset()
    """The latents that the automatic guide infers."""
    has_unguided_latents: bool = False
    """Whether the model has latents that the program's guide never samples."""
    has_local_params: bool = False
    """Whether the model has a `pyro.param` for each task, so that a batch of tasks cannot be split."""
    predictive_strategy: PredictiveStrategy = "closed form"
    scores_read_support: bool = True
    """Whether a query's score depends on the support set other than through the latents."""
    separable_sites: frozenset[str] = frozenset()
    """The guide's sites whose effect on a query factorizes over the embedding dimensions."""
    is_fully_separable: bool = False
    importance_site: str | None = None
    """A non-separable Gaussian latent of each class, whose samples are shifted toward each query."""
    gaussian_site: str | None = None
    """A latent with a Gaussian guide that is the mean of a Gaussian image, so a prediction integrates it."""
    scales_image_variance: bool = True
    """Whether the variance around `gaussian_site` is proportional to the image's, instead of independent."""
    has_sufficient_product: bool = False
    """Whether `Support.product` is a sufficient statistic for all latents."""
    conjugate_site: str | None = None
    """A latent whose unfitted guide is its exact posterior given the preceding latents."""
    models_images: bool = False

    def has_any_axis(self, name: str, *axes: AxisKind) -> bool:
        """Return whether the site `name` has a batch dimension of one of the kinds in `axes`."""
        return any(axis in axes for axis in self.site_axes.get(name, ()))

    @property
    def reads_unlabelled(self) -> bool:
        """Whether any site has a dimension over the unlabelled images."""
        return any("unlabelled" in axes for axes in self.site_axes.values())


DEFAULT_STRUCTURE = ModelStructure()


def get_model_structure(program: Any) -> ModelStructure:
    """Return the structure of `program`, or the default structure if it has none."""
    return getattr(program, "structure", DEFAULT_STRUCTURE)
