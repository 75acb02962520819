"""Validation of a head's program before training, by running it on synthetic features."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyro
import torch
from pyro import poutine
from torch import Tensor

import ppl_meta
from ppl_meta.acceleration.execution import Result
from ppl_meta.errors import IncompatibleError, PplMetaError, summarize_error
from ppl_meta.inference.autoguide import bind_initial_autoguide
from ppl_meta.inference.traces import run_guide, run_model
from ppl_meta.learners.base.head import LOCAL_PREFIX, Head, SupportFeatures
from ppl_meta.models.distributions.normal_inverse_wishart import NormalInverseWishart
from ppl_meta.models.program import require_latent_event_shape
from ppl_meta.models.sites import Site, compute_site_log_prob, get_sample_sites
from ppl_meta.models.structure import ModelStructure
from ppl_meta.structures.gaussians import Support
from ppl_meta.utils.parameters import get_weights
from ppl_meta.utils.random import create_root_key, fork_seeded_rng, sample_normal, split_keys

_DRAW_COUNT, _TASK_COUNT, _CLASS_COUNT = 5, 2, 3


@contextmanager
def wrap_program_errors() -> Iterator[None]:
    """Convert an exception in a program to one message that gives its location in the user's code."""
    try:
        yield
    except PplMetaError as error:  # Pyro appends a table of shapes to a ValueError
        raise type(error)(str(error).partition("Trace Shapes:")[0].rstrip()) from error
    except Exception as error:
        library_directories = [Path(str(module.__file__)).parent for module in (torch, pyro, ppl_meta)]
        user_frames = [
            frame
            for frame in traceback.extract_tb(error.__traceback__)
            if not any(Path(frame.filename).is_relative_to(directory) for directory in library_directories)
            and Path(frame.filename).name != "contextlib.py"
        ]
        location = f" at {user_frames[-1].filename}:{user_frames[-1].lineno}" if user_frames else ""
        raise IncompatibleError(
            f"The model or guide fails on an example task{location}: {summarize_error(error)}"
        ) from error


class HeadValidator:
    """Runs checks on `head`, using a small synthetic batch with `shots` images per class."""

    def __init__(self, head: Head, shots: int) -> None:
        self.head, like = head, head.embedding.bias.detach()
        key = create_root_key(0, "probe", like.device)
        self.keys = split_keys(key, (_TASK_COUNT,))
        self.features = sample_normal(self.keys, (_CLASS_COUNT * shots, head.embedding.input_size)).to(like)
        self.slots = (
            torch.arange(_CLASS_COUNT * shots, device=like.device)
            .view(_CLASS_COUNT, shots)
            .expand(_TASK_COUNT, -1, -1)
        )
        side_size = head.program.side_size
        self.side = sample_normal(self.keys + 1, (_CLASS_COUNT, side_size)).to(like) if side_size else None
        self.weights = {name: value.detach() for name, value in get_weights(head).items()}
        with wrap_program_errors():
            self.weights |= head.create_zero_offsets(self.slots.shape, like)

    @property
    def _support_features(self) -> SupportFeatures:
        return SupportFeatures(self.features, self.slots, side=self.side)

    def call_with_support(self, function: Callable[[Support], Result]) -> Result:
        """Call `function` on the synthetic support sets, inside the program context."""
        support = self.head.embed_support(self.weights, self._support_features)
        with (
            fork_seeded_rng(0, self.keys.device),
            self.head.enter_program_context(self.weights, training=False),
        ):
            return function(support)

    def trace_and_validate_sites(self) -> tuple[dict[str, Site], dict[str, Site]]:
        """Validate the shapes and reparameterization of the guide's sites, and return its and the model's."""
        program = self.head.program

        def trace_sites(support: Support) -> tuple[dict[str, Site], dict[str, Site]]:
            guide_trace = run_guide(
                bind_initial_autoguide(program, support, self.keys), support, self.keys, _DRAW_COUNT
            )
            guide_sites = get_sample_sites(guide_trace)
            for name, site in guide_sites.items():
                _check_guide_site(name, site, program.structure)
            if program.structure.predictive_strategy == "closed form":
                _check_prototypes(guide_sites.get("prototypes"), support)
            return guide_sites, get_sample_sites(
                run_model(program, support, self.keys, _DRAW_COUNT, guide_trace)
            )

        with wrap_program_errors():
            return self.call_with_support(trace_sites)

    def _compute_losses(self, weights: dict[str, Tensor], features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the scalar inner and outer losses of `features` under `weights`."""
        encoded = self._support_features._replace(features=features)
        labels = torch.zeros_like(self.slots).flatten(1)
        with wrap_program_errors(), fork_seeded_rng(0, self.keys.device), torch.enable_grad():
            support = self.head.embed_support(weights, encoded)
            with self.head.enter_program_context(weights, training=True):
                inner_loss = self.head.objective(self.head.program, support, self.keys, features.new_ones(()))
            return inner_loss.sum(), self.head.compute_query_loss(
                weights, encoded, features, labels, self.keys
            )[0]

    def check_losses(self) -> None:
        """Raise `IncompatibleError` unless the inner and outer losses are finite."""
        if not all(loss.isfinite() for loss in self._compute_losses(self.weights, self.features)):
            raise IncompatibleError(
                "The loss is not finite on an example task. Does the prior rule out the guide's draws?"
            )

    def check_second_derivative(self, is_network_adapted: bool) -> None:
        """Raise `IncompatibleError` unless the inner loss is twice differentiable in the adapted tensors.

        Those are the local parameters, and the features if `is_network_adapted`.
        """
        weights = {
            name: value.detach().requires_grad_(name.startswith(LOCAL_PREFIX + "."))
            for name, value in self.weights.items()
        }
        features = self.features.detach().requires_grad_(is_network_adapted)
        adapted = [value for value in (features, *weights.values()) if value.requires_grad]
        loss, _ = self._compute_losses(weights, features)
        advice = "Use inner.order=1, integrate the variable out, or draw it from another distribution."
        if not loss.requires_grad:
            raise IncompatibleError("The inner loss does not depend on anything that the inner loop adapts.")
        if name := next(_find_once_differentiable(loss), None):
            raise IncompatibleError(f"The second derivative through {name} would be silently wrong. {advice}")
        try:
            with torch.enable_grad():
                gradients = torch.autograd.grad(loss, adapted, create_graph=True, materialize_grads=True)
                squared_norm = torch.stack([gradient.square().sum() for gradient in gradients]).sum()
                torch.autograd.grad(squared_norm, adapted, allow_unused=True)
        except RuntimeError as error:
            raise IncompatibleError(f"The inner loss has no second derivative ({error}) {advice}") from error

    @torch.enable_grad()
    def check_no_unregistered_params(self) -> None:
        """Raise `IncompatibleError` if a site depends on a trainable tensor that is not in the learner.

        The learner's own weights are detached here, so any other tensor shows by `requires_grad`.
        """
        program = self.head.program

        def trace_guide(support: Support) -> poutine.Trace:
            bound_program = bind_initial_autoguide(program, support, self.keys)
            return _require_detached(run_guide(bound_program, support, self.keys, _DRAW_COUNT))

        # Separate contexts, since the diagnostics run the model without the guide's `pyro.module` calls.
        with wrap_program_errors():
            guide = self.call_with_support(trace_guide)
            self.call_with_support(
                lambda support: _require_detached(run_model(program, support, self.keys, _DRAW_COUNT, guide))
            )

    def find_weights_without_gradient(self, through_inner_loss: bool) -> list[str]:
        """Return the names of the head's trainable weights that receive no gradient.

        The gradient is of the outer loss, plus the inner loss if `through_inner_loss`.
        """
        trainable = {
            name: self.weights[name].clone().requires_grad_()
            for name, weight in self.head.named_parameters()
            if weight.requires_grad and not name.startswith("embedding.")
        }
        if not trainable:
            return []
        with torch.enable_grad():
            inner_loss, outer_loss = self._compute_losses(
                self.weights | trainable, self.features.clone().requires_grad_()
            )
            total_loss = outer_loss + inner_loss if through_inner_loss else outer_loss
            gradients = torch.autograd.grad(total_loss, list(trainable.values()), allow_unused=True)
        return [name for name, gradient in zip(trainable, gradients, strict=True) if gradient is None]


def _require_detached(trace: poutine.Trace) -> poutine.Trace:
    for name, site in get_sample_sites(trace).items():
        if site["value"].requires_grad or compute_site_log_prob(site).requires_grad:
            raise IncompatibleError(
                f"The site {name!r} depends on a parameter that the learner does not own, so it would never "
                "be trained. Call pyro.module(name, module) before using an nn.Module, in both the model and "
                "the guide if both use it. Or use pyro.param, or freeze it with requires_grad_(False)."
            )
    return trace


def _check_prototypes(site: Site | None, support: Support) -> None:
    if site is None or site["fn"].batch_shape[-2:] != (_TASK_COUNT, _CLASS_COUNT):
        raise IncompatibleError(
            'A likelihood classifies queries from a site named "prototypes", which must lie in '
            "pyro.plate('classes', support.ways, dim=-1)."
        )
    require_latent_event_shape(site["fn"], support, "guide")


def _check_guide_site(name: str, site: Site, structure: ModelStructure) -> None:
    distribution, dim = site["fn"], structure.task_dim
    is_in_task_plate = any(
        frame.dim == dim and frame.size == _TASK_COUNT for frame in site["cond_indep_stack"]
    )
    if name in structure.site_axes and is_in_task_plate == (name in structure.shared_sites):
        expected_location = (
            "outside the task plate"
            if is_in_task_plate
            else f"in pyro.plate('tasks', support.tasks, dim={dim})"
        )
        raise IncompatibleError(
            f"The guide's site {name!r} must lie {expected_location}, as the model's does."
        )
    if distribution.log_prob(site["value"]).shape[: dim + 1 or None] != (_DRAW_COUNT, _TASK_COUNT):
        raise IncompatibleError(
            f"The guide's site {name!r} must lie in pyro.plate('tasks', support.tasks, dim={dim}), with no "
            "batch dimension left of that. Is a .to_event(1) missing?"
        )
    # An exact guide's ELBO is independent of its draws, so they need no gradient.
    is_exact = isinstance(distribution, NormalInverseWishart)
    if not (site["is_observed"] or distribution.has_rsample or is_exact):
        raise IncompatibleError(
            f"The guide's site {name!r} has no rsample, so its gradient would be wrong. Leave a discrete "
            "latent out of the guide, and it is summed out exactly."
        )


def _find_once_differentiable(value: Tensor) -> Iterator[str]:
    """Yield the names of the `once_differentiable` functions in the autograd graph of `value`."""
    visited, pending = set(), [value.grad_fn]
    while pending:
        node: Any = pending.pop()
        if node is None or node in visited:
            continue
        visited.add(node)
        pending += [parent for parent, _ in node.next_functions]
        function = getattr(node, "_forward_cls", None)
        if function and function.backward.__code__.co_qualname.startswith("once_differentiable"):
            yield function.__name__.strip("_")
