"""Amortized Bayesian prototype meta-learning (Sun, Wu, Li, Yang and Xue, AISTATS 2021): `--method abpml`.

A network maps image i to a Gaussian N(mᵢ, vᵢ). Class c has support images S_c and a latent prototype z_c.

    guide        q(z_c) = N(μ_c, s_c),  1/s_c = mean of 1/vᵢ,  μ_c = s_c · mean of mᵢ/vᵢ,  over S_c     Eq. 6
    prior term   KL_c = mean of KL(q(z_c) ‖ N(mᵢ, vᵢ)) over S_c                                       Eq. 7
                 or, at one shot, KL(q(z_c) ‖ Eq. 6 over all the task's images)
    likelihood   p(label = c | image) ∝ N(m; μ_c, s_c)                                                Eq. 8, 9
    inner step   φ ← φ − α ∇φ (the support set's mean cross-entropy + the mean of KL_c)               Alg. 1

φ is the network's weights. Every task initializes them to θ, which minimizes the query cross-entropy,
differentiated through the inner steps. Other priors, guides and likelihoods use the same `model` and `guide`.
"""

import pyro
import pyro.distributions as dist
import torch
from pyro.distributions.util import broadcast_shape
from torch import Tensor
from torch.distributions import Distribution, kl_divergence

from ppl_meta.errors import IncompatibleError
from ppl_meta.guides.automatic import AutomaticGuide
from ppl_meta.guides.base import Guide
from ppl_meta.models.likelihoods.base import Likelihood
from ppl_meta.models.moments import collapse_enumerated_dims
from ppl_meta.models.priors.base import Prior
from ppl_meta.models.program import Program, get_guide_input, require_latent_event_shape
from ppl_meta.models.sites import as_prior, hide_plates
from ppl_meta.structures.gaussians import Gaussians, Prototypes, Support, compute_pairwise_log_density


class PrototypeProgram(Program):
    """The Pyro model and guide composed of a `prior`, a variational `family` and a `likelihood`."""

    likelihood: Likelihood

    def __init__(self, prior: Prior, family: Guide, likelihood: Likelihood) -> None:
        super().__init__()
        self.prior, self.family, self.likelihood = prior, family, likelihood
        self.reads_unadapted, self.side_size = prior.reads_unadapted, prior.side_size
        if isinstance(family, AutomaticGuide):
            self.automatic = family

    def model(self, support: Support) -> None:
        with pyro.plate("tasks", support.tasks, dim=-2):
            with as_prior(), hide_plates():
                prior = require_latent_event_shape(self.prior(support), support, "prior")
            with pyro.plate("classes", support.ways, dim=-1):
                draws = pyro.sample("prototypes", prior)
            distribution = (
                self.family(get_guide_input(support), prior) if self.likelihood.reads_guide else prior
            )
            with hide_plates():
                self.likelihood.observe(support, Prototypes(draws, distribution))

    def guide(self, support: Support) -> Prototypes:
        with pyro.plate("tasks", support.tasks, dim=-2):
            with hide_plates() if self.prior.has_guide else self.left_to_automatic_guide():
                prior = collapse_enumerated_dims(
                    require_latent_event_shape(self.prior.guide(support), support, "prior"), support.loc
                )
            posterior = require_latent_event_shape(
                self.family(get_guide_input(support), prior), support, "guide"
            )
            with pyro.plate("classes", support.ways, dim=-1):
                draws = pyro.sample("prototypes", posterior, infer={"automatic": not self.has_own_guide})
        # torch.broadcast_shapes would import SymPy.
        shape = torch.Size(broadcast_shape(prior.batch_shape, (support.tasks, 1)))
        is_shared_by_classes = shape[-1] == 1 and self.prior.covers_unseen_classes
        return Prototypes(draws, posterior, prior.expand(shape) if is_shared_by_classes else None)

    def build(self, latent: int) -> None:
        for part in (self.prior, self.family, self.likelihood):
            part.build(latent)

    @property
    def has_own_guide(self) -> bool:
        return self.family is not self.automatic

    def is_explained_by_likelihood(self) -> bool:
        later_sites = self.structure.latent_sites[self.structure.latent_sites.index("prototypes") + 1 :]
        return all(self.structure.has_any_axis(name, "unlabelled") for name in later_sites)


class HarmonicGuide(Guide):
    """Eq. 6: the harmonic mean of a class's variances, around the precision-weighted mean of its images."""

    def forward(self, support: Support, prior: Distribution) -> Distribution:
        return support.geometric_mean().distribution()


class SupportPrior(Prior):
    """Eq. 7: the prior of a prototype is given by the support images of its class.

    With G the geometric mean of their Gaussians, the paper's mean of KL(q ‖ image) equals KL(q ‖ G) plus the
    mean of KL(G ‖ image): a sample site and a factor. A class with one image uses the geometric mean over the
    task, but only in a learner trained at one shot; that step would degrade any other.

    Args:
        held: Whether the images are embedded with the meta-learned weights instead of the adapted ones.
    """

    covers_unseen_classes = False

    def __init__(self, held: bool = False) -> None:
        super().__init__()
        self.reads_unadapted, self.pools_singleton_classes = held, True

    def trains_at(self, shots: int) -> None:
        self.pools_singleton_classes = shots == 1

    def forward(self, support: Support) -> Distribution:
        if self.reads_unadapted:
            support = support.unadapted or support
        classes = support.geometric_mean()
        task_var = support.task_mean(support.var.reciprocal()).reciprocal()
        task_loc = task_var * support.task_mean(support.loc / support.var)
        if support.shots == 1:
            return (Gaussians(task_loc, task_var) if self.pools_singleton_classes else classes).distribution()

        images = Gaussians(support.loc, support.var).distribution()
        divergences = kl_divergence(classes.unsqueeze(2).distribution(), images)  # 0 for a one-image class
        pyro.factor("agreement", -support.class_mean(divergences[..., None]).sum(1))
        is_pooled = (support.counts == 1) & self.pools_singleton_classes
        loc, var = task_loc.where(is_pooled, classes.loc), task_var.where(is_pooled, classes.var)
        return Gaussians(loc, var).distribution()


class PlugIn(Likelihood):
    """Eq. 8 and 9: an image's mean is scored under a Gaussian with the guide's moments, without sampling."""

    reads_guide = True

    def reads_draws(self, prototypes: Distribution) -> bool:
        return type(self) is not PlugIn

    def logits(self, images: Gaussians, prototypes: Prototypes) -> Tensor:
        guide = prototypes.distribution
        try:
            classes = None if isinstance(guide, dist.Delta) else Gaussians(guide.mean, guide.variance)
        except NotImplementedError:
            classes = None
        if classes is None:
            raise IncompatibleError(
                "The plug-in likelihood needs a guide with a mean and a positive variance in closed form. "
                "Omit the likelihood to use the default for this guide and prior."
            )
        return compute_pairwise_log_density(classes, images.loc, classes.loc).mT
