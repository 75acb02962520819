"""Separates the two-covariance model's log-scales from the latents that they scale."""

from typing import NamedTuple

from torch import Tensor

from ppl_meta.inference.sampling import CounterRngMessenger
from ppl_meta.models.closed_form.predictive import infer_center, infer_prototypes
from ppl_meta.models.closed_form.statistics import ClassStatistics, Variances
from ppl_meta.models.sites import Site, unwrap_distribution
from ppl_meta.structures.gaussians import Gaussians

LOG_SCALES_SITE = "log_scales"
SCALE_NAMES = ("overall", "between_ratio", "centre_ratio")


class ScaleModeMessenger(CounterRngMessenger):
    """Fixes the log-scales at their guide's mode, and samples the other latents given that value."""

    def sample_site(self, site: Site) -> Tensor:
        if site["name"] == LOG_SCALES_SITE:
            return unwrap_distribution(site["fn"]).mean.expand(site["fn"].shape())
        return super().sample_site(site)


class NonCenteredCoordinates(NamedTuple):
    """Standardises the centre and the prototypes by their Gaussian posterior given the log-scales.

    This removes the funnel that stalls NUTS and annealing. Latents are [draw, task, n, *event].
    """

    statistics: ClassStatistics
    variance: Tensor

    def _infer_moments(self, log_scales: Tensor, center: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the mean and standard deviation of the centre, or of the prototypes given `center`."""
        variances = Variances.from_log_scales(log_scales, self.variance)
        if center is None:
            loc, var = infer_center(self.statistics, variances)
        else:
            loc, var = infer_prototypes(self.statistics, Gaussians(center, 0 * center), variances)
        return loc, var.sqrt().expand_as(loc)

    def standardize_latents(self, latents: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return `latents` with the center and the prototypes standardized."""
        result = dict(latents)
        for name, center in (("centre", None), ("prototypes", latents["centre"])):
            loc, scale = self._infer_moments(latents[LOG_SCALES_SITE], center)
            result[name] = (latents[name] - loc) / scale
        return result

    def restore_latents(self, values: dict[str, Tensor]) -> tuple[dict[str, Tensor], Tensor]:
        """Return the latents, and the log-determinant [draw, task] of their Jacobian in `values`."""
        center_loc, center_scale = self._infer_moments(values[LOG_SCALES_SITE])
        center = center_loc + center_scale * values["centre"]
        loc, scale = self._infer_moments(values[LOG_SCALES_SITE], center)
        log_jacobian = center_scale.log().sum((-2, -1)) + scale.log().sum((-2, -1))
        return values | {"centre": center, "prototypes": loc + scale * values["prototypes"]}, log_jacobian


class IdentityCoordinates:
    """The identity parameterization, for all other models."""

    def standardize_latents(self, latents: dict[str, Tensor]) -> dict[str, Tensor]:
        return latents

    def restore_latents(self, values: dict[str, Tensor]) -> tuple[dict[str, Tensor], float]:
        return values, 0.0
