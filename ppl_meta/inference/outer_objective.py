"""The objective that meta-training minimises after the inner loop."""

from typing import Literal

from torch import Tensor

from ppl_meta.component.base import Part
from ppl_meta.component.settings import NonNegativeFloat, PositiveFloat, SampleCount
from ppl_meta.inference.predictive import PosteriorPredictive
from ppl_meta.inference.traces import estimate_elbo_terms
from ppl_meta.models.program import Program
from ppl_meta.structures.gaussians import Gaussians, Support
from ppl_meta.utils.metrics import compute_log_loss


class OuterObjective(Part):
    """The loss that meta-training minimises once the inner loop has ended.

    Args:
        query: The loss per query. "log-expected" is -log E_q p(query | z), the loss of the prediction itself.
            "expected-log" is -E_q log p(query | z). They are equal for the plug-in likelihood.
        support_elbo: The weight of an added term, the negative ELBO per support image.
        particles: The number of draws of the prototypes that estimate both terms.
        tasks_in_all: The effective number of independent tasks in the training data. The KL term of a
            latent that all tasks share is divided by it.
    """

    kind = "outer"

    def __init__(
        self,
        query: Literal["log-expected", "expected-log"] = "log-expected",
        support_elbo: NonNegativeFloat = 0.0,
        particles: SampleCount = 8,
        tasks_in_all: PositiveFloat = 1000.0,
    ) -> None:
        super().__init__()
        self.query, self.support_elbo, self.particles = query, support_elbo, particles
        self.tasks_in_all = tasks_in_all

    def query_term(
        self,
        posterior: PosteriorPredictive,
        queries: Gaussians,
        labels: Tensor,
        tempering: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return the query loss [task] and the log-probabilities [task, query, class].

        Args:
            posterior: The posterior predictive.
            queries: The query embeddings, [task, query, latent].
            labels: The class of each query.
            tempering: An inverse temperature that multiplies the scores.
        """
        log_probs = posterior.compute_log_probs(queries)
        log_probs = log_probs if tempering is None else (tempering * log_probs).log_softmax(-1)
        if self.query == "log-expected":
            return compute_log_loss(log_probs, labels).mean(-1), log_probs
        logits = posterior.compute_logits(queries)
        draw_losses = compute_log_loss(
            (logits if tempering is None else tempering * logits).log_softmax(-1), labels
        )
        return draw_losses.mean(-1).reshape(-1, len(labels)).mean(0), log_probs

    def support_term(self, program: Program, support: Support, keys: Tensor) -> Tensor:
        """Return `support_elbo` × the negative ELBO of `program` per image of `support`, [task]."""
        # The means are this term's data. With gradients, they would collapse to raise its density.
        unlabelled = support.unlabelled and support.unlabelled._replace(loc=support.unlabelled.loc.detach())
        detached = support._replace(loc=support.loc.detach(), unlabelled=unlabelled)
        terms = estimate_elbo_terms(program, detached, keys, self.particles, analytic=True)
        loss = terms.divergence - terms.log_likelihood
        if program.structure.shared_sites:
            loss = loss + terms.shared_divergence / self.tasks_in_all
        return self.support_elbo * (loss.mean(0) / support.counts.sum((1, 2)))
