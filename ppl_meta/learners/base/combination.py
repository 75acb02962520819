"""Checks that reject incompatible combinations of parts."""

from typing import Any

import pyro.distributions as dist
from torch.distributions import Distribution

from ppl_meta.errors import IncompatibleError
from ppl_meta.inference import AbpmlObjective, ImportanceWeighted, InnerLoop
from ppl_meta.learners.base.head import Head
from ppl_meta.learners.base.head_checks import HeadValidator
from ppl_meta.models.abpml import PrototypeProgram, SupportPrior
from ppl_meta.models.distributions.normal_inverse_wishart import NormalInverseWishart
from ppl_meta.models.likelihoods import ClassCovariance
from ppl_meta.models.two_covariance import TwoCovarianceGuide, TwoCovarianceLikelihood, TwoCovariancePrior

_TWO_COVARIANCE_PART_TYPES = {
    "prior": TwoCovariancePrior,
    "guide": TwoCovarianceGuide,
    "likelihood": TwoCovarianceLikelihood,
}


def is_two_covariance(parts: dict[str, Any]) -> bool:
    """Return whether the prior, guide or likelihood in `parts` belongs to the two-covariance model."""
    return any(isinstance(parts[kind], part_type) for kind, part_type in _TWO_COVARIANCE_PART_TYPES.items())


def check_two_covariance_parts(parts: dict[str, Any]) -> None:
    """Raise `IncompatibleError` unless the prior, guide and likelihood all implement that model."""
    for kind, expected in _TWO_COVARIANCE_PART_TYPES.items():
        actual = type(parts[kind])
        methods = [name for name in ("forward", "guide", "observe") if name in vars(expected)]
        if not all(getattr(actual, name, None) is getattr(expected, name) for name in methods):
            raise IncompatibleError(
                f"The two-covariance prior, guide and likelihood share a covariance and a closed form, so "
                f"the {kind} cannot be {actual.__name__}. To build on that model, use embedding=whitened "
                "with any other prior, guide and likelihood."
            )


def validate_head(head: Head) -> None:
    """Raise `IncompatibleError` if `head`'s program fails on an example task or its objective is invalid."""
    validator = HeadValidator(head, shots=2)
    (guide_sites, model_sites), program = validator.trace_and_validate_sites(), head.program
    if "prototypes" in model_sites and isinstance(model_sites["prototypes"]["fn"], NormalInverseWishart):
        _check_wishart_compatibility(head)
    auxiliary_sites = guide_sites.keys() - model_sites.keys()  # with these, a Delta only forwards their draws
    is_point_mass = program.automatic.family == "point-mass" or (
        program.has_own_guide
        and isinstance(guide_sites.get("prototypes", {}).get("fn"), dist.Delta)
        and not auxiliary_sites
    )
    if is_point_mass and isinstance(head.objective, ImportanceWeighted):
        raise IncompatibleError("A point mass has no density for importance weights. Use the elbo objective.")
    validator.check_losses()


def check_guide_compatibility(program: PrototypeProgram) -> None:
    """Raise `IncompatibleError` if the guide of `program` does not match its likelihood."""
    likelihood_name = type(program.likelihood).__name__
    if program.likelihood.reads_guide and not program.has_own_guide:
        raise IncompatibleError(
            f"{likelihood_name} ignores the prototypes' draws, so the automatic guide has nothing to fit. "
            "Use the generative likelihood."
        )
    if program.has_own_guide and program.likelihood.partners.get("guide") == "automatic":
        raise IncompatibleError(
            f"{type(program.family).__name__} takes each image as a Gaussian around its class's prototype, "
            f"but {likelihood_name} has another distribution. Use the automatic guide."
        )


def _check_wishart_compatibility(head: Head) -> None:
    objective = head.objective
    if not isinstance(head.program.likelihood, ClassCovariance):
        raise IncompatibleError(
            "A Wishart prior is over class covariances, which only the class-covariance likelihood reads."
        )
    if head.outer.query == "expected-log":
        raise IncompatibleError(
            "outer.query=expected-log needs draws of the class covariances, which are integrated out."
        )
    if (
        isinstance(objective, AbpmlObjective | ImportanceWeighted)
        or objective.kl_weight != 1
        or objective.kl_warm_up
    ):
        raise IncompatibleError(
            "With a Wishart prior the guide is exact and the ELBO is the evidence, so there is nothing to "
            "reweigh. Use the elbo objective with kl_weight=1 and no warm-up."
        )


def check_head_trainable(head: Head, inner: InnerLoop, is_network_adapted: bool, shots: int) -> None:
    """Raise `IncompatibleError` if a setting has no effect, or a meta-gradient would be wrong or missing.

    Args:
        head: The built head to check.
        inner: The inner loop.
        is_network_adapted: Whether the inner loop adapts encoder or embedding weights.
        shots: The number of support images per class in training.
    """
    validator = HeadValidator(head, shots)
    validator.check_no_unregistered_params()
    if not inner.steps:
        _check_without_inner_steps(head, inner)
    elif not is_network_adapted and not head.local_param_names:
        raise IncompatibleError("The inner loop has steps but nothing to adapt. Set inner.steps=0.")
    if head.program.reads_unadapted and not is_network_adapted:
        raise IncompatibleError("prior.held has no effect unless the inner loop adapts the network.")

    program = head.program
    if program.structure.shared_sites and not head.outer.support_elbo:
        raise IncompatibleError(
            f"All tasks share {min(program.structure.shared_sites)!r}, and no loss has its KL term. "
            "Set outer.support_elbo, for example to 0.01."
        )
    if isinstance(program, PrototypeProgram) and type(program.prior) is not SupportPrior:
        has_kl_term = head.outer.support_elbo or (inner.steps and head.objective.kl_weight)
        if program.has_own_guide and not has_kl_term and not _is_prior_read_by_guide(validator, program):
            raise IncompatibleError(
                f"{type(program.prior).__name__} would have no effect: the guide does not read it, and "
                "no loss has its KL term. Use the conjugate guide, inner steps with a KL weight, or "
                "outer.support_elbo."
            )

    is_second_order = inner.steps > 0 and inner.order == 2
    if is_second_order:
        validator.check_second_derivative(is_network_adapted)
    if untrained_names := validator.find_weights_without_gradient(through_inner_loss=is_second_order):
        raise IncompatibleError(
            f"The weight {untrained_names[0]} would never be trained, as no meta-gradient reaches it. "
            "Second-order inner steps or outer.support_elbo train whatever the ELBO reads."
        )


def _check_without_inner_steps(head: Head, inner: InnerLoop) -> None:
    objective = head.objective
    is_set_by_option = {
        "A guide with local parameters": head.local_param_names,
        "The importance-weighted objective": isinstance(objective, ImportanceWeighted),
        "A KL weight or warm-up": objective.kl_weight != 1 or objective.kl_warm_up,
        "inner.learn_rates": inner.learn_rates,
        "inner.optimiser": inner.optimiser != "sgd",
    }
    for option, is_set in is_set_by_option.items():
        if is_set:
            raise IncompatibleError(
                f"{option} has no effect without inner steps. Set inner.steps to 1 or more."
            )


class _PriorReadError(Exception):
    """Signals that a guide accessed the prior."""


class _SentinelDistribution(Distribution):
    """A distribution that raises `_PriorReadError` on any attribute access."""

    def __getattribute__(self, name: str) -> Any:
        raise _PriorReadError


def _is_prior_read_by_guide(validator: HeadValidator, program: PrototypeProgram) -> bool:
    try:
        validator.call_with_support(
            lambda support: program.family.forward(support, object.__new__(_SentinelDistribution))
        )
    except _PriorReadError:
        return True
    return False
