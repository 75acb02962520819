"""The settings of the automatic guide, which infers any continuous latent that has no guide."""

import logging
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from pyro.infer import autoguide
from torch.distributions import Distribution

from ppl_meta.component.settings import LayerWidth, get_signature_parameters
from ppl_meta.errors import IncompatibleError
from ppl_meta.guides.base import Guide
from ppl_meta.structures.gaussians import MIN_PRECISION, Gaussians, Support

log = logging.getLogger("ppl_meta")

GuideFamily = Literal["conditional", "mean-field", "low-rank", "full-rank", "point-mass"]
StepCount = Annotated[int, Field(ge=0, le=1000)]
_FAMILY_BY_AUTOGUIDE: dict[type, GuideFamily] = {
    autoguide.AutoNormal: "mean-field",
    autoguide.AutoDiagonalNormal: "mean-field",
    autoguide.AutoLowRankMultivariateNormal: "low-rank",
    autoguide.AutoMultivariateNormal: "full-rank",
    autoguide.AutoDelta: "point-mass",
}
_KMEANS_ITERATIONS = 3
VERSION_1_DEFAULTS = {"steps": 4, "test_steps": 24, "rate": 0.5}
"""The defaults of `AutomaticGuide` that differ in a learner whose `inference_version` is 1."""


class AutomaticGuide(Guide):
    """A Gaussian over each latent in unconstrained space, fitted to each task by SVI.

    Each Gaussian is initialized from the latent's prior. For a latent that is the location of a class's
    images, such as `prototypes`, the prior is multiplied by the Gaussians of those images. Natural-gradient
    steps in a `higher` loop then optimize it.

    Args:
        family: The variational family. With "conditional", each latent's Gaussian depends on the samples of
            the preceding latents, as its prior does. The others are the families of Pyro's `AutoNormal`,
            `AutoLowRankMultivariateNormal`, `AutoMultivariateNormal` and `AutoDelta`.
        steps: The number of steps in meta-training, which differentiates through them.
        test_steps: The number of steps outside meta-training.
        rate: The maximum step size, as a fraction of a full natural-gradient step.
        particles: The number of samples per step. It must be even.
        order: 2 differentiates through the gradients of the steps, and 1 treats them as constants.
        rank: The rank of the "low-rank" family.
    """

    partners: ClassVar = {"prior": "gaussian", "likelihood": "generative"}

    def __init__(
        self,
        family: GuideFamily = "conditional",
        steps: StepCount = 3,
        test_steps: StepCount = 10,
        rate: Annotated[float, Field(gt=0, le=1)] = 1.0,
        particles: Annotated[int, Field(ge=2, le=10_000, multiple_of=2)] = 8,
        order: Literal[1, 2] = 2,
        rank: LayerWidth = 4,
    ) -> None:
        super().__init__()
        self.family, self.steps, self.test_steps = family, steps, test_steps
        self.rate, self.particles, self.order, self.rank = rate, particles, order, rank

    def forward(self, support: Support, prior: Distribution) -> Distribution:
        """Return `prior` as a placeholder, which `inference.autoguide` replaces with the fitted Gaussian."""
        return prior

    def replace_defaults(self, values: Mapping[str, Any]) -> None:
        """Take from `values` each setting named in `VERSION_1_DEFAULTS` that still has its default."""
        parameters = get_signature_parameters(AutomaticGuide.__init__)
        for name in VERSION_1_DEFAULTS.keys() & values.keys() & self.settings.keys():
            if self.settings[name] == parameters[name].default:
                self.settings[name] = values[name]
                setattr(self, name, values[name])

    def copy_with_settings(self, **settings: Any) -> "AutomaticGuide":
        """Return a new guide in which `settings` override the constructor arguments of this one."""
        return AutomaticGuide(**(self.settings | settings))


def get_autoguide_settings(guide: Any) -> dict[str, Any] | None:
    """Return the `AutomaticGuide` settings that are equivalent to a Pyro autoguide.

    Args:
        guide: A Pyro autoguide, its class, or any other guide.

    Returns:
        Constructor arguments of `AutomaticGuide`, or None if `guide` is not a Pyro autoguide.

    Raises:
        IncompatibleError: If the autoguide has no equivalent family.
    """
    guide_class = guide if isinstance(guide, type) else type(guide)
    if not issubclass(guide_class, autoguide.AutoGuide | autoguide.AutoMessenger):
        return None
    if guide_class not in _FAMILY_BY_AUTOGUIDE:
        raise IncompatibleError(
            f"Pyro's {guide_class.__name__} has one set of parameters, but each task needs its own. "
            f"Omit the guide, or use one of {', '.join(cls.__name__ for cls in _FAMILY_BY_AUTOGUIDE)}."
        )
    if guide_class is not guide:
        log.info(
            "%s is initialized from each task, not by init_loc_fn or init_scale",
            guide_class.__name__,
        )
    rank_setting = {"rank": guide.rank} if getattr(guide, "rank", None) else {}
    return {"family": _FAMILY_BY_AUTOGUIDE[guide_class]} | rank_setting


def compute_cluster_evidence(support: Support, cluster_count: int) -> Gaussians:
    """Cluster each class's images by k-means, and return the product of the Gaussians in each cluster.

    Args:
        support: The embedded support sets.
        cluster_count: The number of clusters per class.

    Returns:
        The likelihood of each cluster's center, as Gaussians of shape [task, class, cluster, latent].
    """
    if cluster_count == 1:
        return support.product().unsqueeze(-2)

    # Farthest-point initialization. The two images of a 2-shot class tie, so their index breaks the tie.
    points, seeds = support.loc.detach(), []
    min_distances = (points - support.class_mean(points)[:, :, None]).square().sum(-1)
    min_distances = min_distances * (1 + 1e-3 / torch.arange(1, support.shots + 1, device=points.device))
    for index in range(cluster_count):
        farthest = min_distances.masked_fill(~support.mask, -1).argmax(-1)[..., None, None]
        seeds.append(points.gather(2, farthest.expand(-1, -1, 1, points.shape[-1])))
        distances = (points - seeds[-1]).square().sum(-1)
        min_distances = torch.minimum(min_distances, distances) if index else distances

    centers, cluster_indices = torch.cat(seeds, 2), torch.arange(cluster_count, device=points.device)
    for _ in range(_KMEANS_ITERATIONS):
        distances = centers.detach().square().sum(-1)[:, :, None] - 2 * points @ centers.detach().mT
        is_nearest = distances.argmin(-1)[..., None] == cluster_indices
        membership = (is_nearest & support.mask[..., None]).to(points).mT
        var = F.threshold(membership @ support.var.reciprocal(), MIN_PRECISION, MIN_PRECISION).reciprocal()
        centers = var * (membership @ (support.loc / support.var))
    return Gaussians(centers, var)
