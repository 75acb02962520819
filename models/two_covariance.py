"""The two-covariance model: between-class covariance B and within-class covariance W.

    log s, log r, log k ~ Normal                        the task's scales
    Ω ~ InverseWishart, mean I, pseudo-count `df`       the task's correction to both covariances
    center    ~ N(0, s k Ω)
    prototype ~ N(center, B),     B = s r Ω
    feature   ~ N(prototype, W),  W = s V^½ Ω V^½

`WhitenedEmbedding` meta-learns the coordinates in which B is the identity and W is the diagonal V, on average
over tasks. Ω is integrated out, so each site is a matrix Student-t. Given the scales, the guide is the exact
posterior if V is isotropic.
"""

import math
from typing import ClassVar

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from ppl_meta.component.settings import PositiveFloat
from ppl_meta.guides.base import Guide
from ppl_meta.models.closed_form import predictive
from ppl_meta.models.closed_form.isotropic import LOG_SCALE_STD
from ppl_meta.models.closed_form.scales import infer_log_scales
from ppl_meta.models.closed_form.statistics import ClassStatistics, Hyperparameters, Variances
from ppl_meta.models.distributions.matrix_student_t import InverseWishart, MatrixStudentT
from ppl_meta.models.likelihoods.base import Likelihood, for_each_shot, observe_images
from ppl_meta.models.priors.base import Prior
from ppl_meta.structures.gaussians import Gaussians, Prototypes, Support
from ppl_meta.utils.linalg import compute_cholesky_or_nan

_PARTNER_NAMES = dict.fromkeys(("prior", "guide", "likelihood"), "two-covariance")


class PrototypePrior(MatrixStudentT):
    """p(prototypes | scales, center). It also passes the task's `variances` to the guide and likelihood."""

    def __init__(self, center: Tensor, variances: Variances, df: Tensor) -> None:
        covariance = InverseWishart(df, center * variances.centre.rsqrt(), 1)
        super().__init__(Gaussians(center, variances.between), covariance)
        self.variances = variances


class TwoCovariancePrior(Prior):
    """The prior of a task's scales, center and prototypes. The arguments initialize learned parameters.

    Args:
        df_per_feature: The inverse-Wishart prior's pseudo-count in images, divided by the number of features.
        dimensions: The effective dimensionality of the features. The guide of the scales and the predictive
            temper each density so that it counts at most this many dimensions.
    """

    partners: ClassVar = _PARTNER_NAMES
    start: Tensor
    log_scale_std: Tensor

    def __init__(self, df_per_feature: PositiveFloat = 8.0, dimensions: PositiveFloat = 50.0) -> None:
        super().__init__()
        self.df_per_feature, self.dimensions = df_per_feature, dimensions

    def build(self, latent: int) -> None:
        # The parameters are offsets, so that weight decay regularizes toward the initial values.
        initial_values = [0.0, 0.0, -1.0, math.log(self.df_per_feature * latent), math.log(self.dimensions)]
        self.start = nn.Buffer(torch.tensor(initial_values), persistent=False)
        self.offsets = nn.Parameter(torch.zeros(len(initial_values)))
        self.log_scale_std = nn.Buffer(torch.tensor(LOG_SCALE_STD), persistent=False)

    def get_hyperparameters(self, support: Support) -> Hyperparameters:
        """Return the learned hyperparameters, with the mean embedding variance of each task in `support`."""
        log_scale_loc, log_counts = (self.start + self.offsets).split(3)
        return Hyperparameters(
            support.task_mean(support.var), log_scale_loc, self.log_scale_std, *log_counts.exp()
        )

    def fit_predictive(self, support: Support) -> predictive.TaskPredictive:
        """Return the posterior predictive given `support`, with every latent integrated out."""
        statistics = ClassStatistics.from_support(support)
        return predictive.TaskPredictive.from_statistics(statistics, self.get_hyperparameters(support))

    def forward(self, support: Support) -> Distribution:
        prior = self.get_hyperparameters(support)
        log_scales = pyro.sample("log_scales", dist.Normal(*prior[1:3]).to_event(1))
        variances = Variances.from_log_scales(log_scales, prior.variance)
        origin = torch.zeros_like(variances.within)
        covariance = InverseWishart(prior.df, origin[..., :0, :])
        center = pyro.sample("centre", MatrixStudentT(Gaussians(origin, variances.centre), covariance))
        return PrototypePrior(center, variances, prior.df)

    def guide(self, support: Support) -> Distribution:
        prior, statistics = self.get_hyperparameters(support), ClassStatistics.from_support(support)
        mode, covariance = (values[:, None] for values in infer_log_scales(statistics, prior))
        laplace = dist.MultivariateNormal(mode, scale_tril=compute_cholesky_or_nan(covariance))
        variances = Variances.from_log_scales(pyro.sample("log_scales", laplace), prior.variance)
        moments = predictive.infer_center(statistics, variances)
        rows = predictive.compute_scatter_rows(statistics, moments.loc, variances)
        posterior = MatrixStudentT(moments, InverseWishart(prior.df, rows, support.counts.sum(1)))
        return PrototypePrior(pyro.sample("centre", posterior), variances, prior.df)


class TwoCovarianceGuide(Guide):
    """The conjugate update of the prototypes and Ω, given the task's scales and center."""

    partners: ClassVar = _PARTNER_NAMES

    def forward(self, support: Support, prior: Distribution) -> Distribution:
        assert isinstance(prior, PrototypePrior)
        statistics, center = ClassStatistics.from_support(support), Gaussians(prior.loc, 0 * prior.loc)
        rows = predictive.compute_scatter_rows(statistics, prior.loc, prior.variances)
        covariance = InverseWishart(prior.covariance.df, rows, support.counts.sum(1) + 1)
        return MatrixStudentT(predictive.infer_prototypes(statistics, center, prior.variances), covariance)


class TwoCovarianceLikelihood(Likelihood):
    """feature ~ N(its class's prototype, W). Queries are classified with every latent integrated out."""

    partners: ClassVar = _PARTNER_NAMES
    models_images = integrates_latents = has_logits = True

    def observe(self, support: Support, prototypes: Prototypes) -> None:
        draws, prior, _ = prototypes
        assert isinstance(prior, PrototypePrior)
        moments = Gaussians(for_each_shot(draws, support), prior.variances.within)
        features = MatrixStudentT(moments, prior.condition_covariance(draws), support.mask.flatten(1))
        observe_images("embeddings", features, support.images.loc, support)
