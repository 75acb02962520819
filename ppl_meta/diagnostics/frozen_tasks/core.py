"""The data of `FrozenTasks`, its constructors, and the context in which its Pyro program runs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from ppl_meta.acceleration.execution import Result
from ppl_meta.data import Split
from ppl_meta.errors import InputError
from ppl_meta.evaluation.episodes import map_adapted_episodes
from ppl_meta.evaluation.features import create_episode_sampler
from ppl_meta.inference.autoguide import AutoGuideState, bind_autoguide_state, fit_autoguide
from ppl_meta.inference.inner_loop import scale_per_task
from ppl_meta.learners.base.core import LearnerCore
from ppl_meta.learners.base.learner import Learner
from ppl_meta.learners.base.posterior import Posterior
from ppl_meta.learners.empirical_bayes import EmpiricalBayes
from ppl_meta.learners.prototype import PrototypeLearner
from ppl_meta.models.program import Program
from ppl_meta.models.structure import ModelStructure
from ppl_meta.structures.episode import EpisodeShape
from ppl_meta.structures.gaussians import Support
from ppl_meta.utils.parameters import Weights, get_weights, select_by_prefix
from ppl_meta.utils.random import create_root_key, derive_keys, fork_seeded_rng, split_keys
from ppl_meta.utils.trees import map_tensors

CPU = torch.device("cpu")
_MAX_VALUES_PER_CHUNK, _MAX_DRAWS_PER_CHUNK = 4_000_000, 250

ProgramLearner = PrototypeLearner | EmpiricalBayes
RngStreamId = int | str
"""The name of a random stream. Draws from different streams are independent."""


def to_cpu_float64(values: Any) -> Any:
    """Detach the tensors in `values` and move them to the CPU, with floating-point ones in float64."""
    # Log importance ratios are small differences of large sums, so float32 is not enough.
    return map_tensors(
        lambda value: value.detach().to(CPU, torch.float64 if value.is_floating_point() else None), values
    )


def has_prototypes(learner: LearnerCore) -> bool:
    """Return whether `learner` has a Pyro program over prototypes, which the posterior checks require."""
    return isinstance(learner, ProgramLearner)


@dataclass(frozen=True, eq=False)
class FrozenTasksBase:
    """The fields and constructors of `FrozenTasks`."""

    learner: ProgramLearner
    """The prototype learner or `EmpiricalBayes` whose Pyro program is run."""
    weights: Weights
    """The adapted weights of the learner's head."""
    support: Support
    """The embedded support sets, in float64 on the CPU."""
    keys: Tensor
    """The random key of each task, of shape [task]."""
    losses: Tensor
    """The inner objective before each step, of shape [task, step]."""
    kl_weight: float
    """The weight of the KL term in the inner objective."""
    rates: Tensor | None
    """The inner learning rates [task, step], or None if the learner has no hyperprior."""

    @classmethod
    def of_state(cls, learner: LearnerCore, state: Any, seed: int = 0) -> Self:
        """Freeze the tasks in `state`, the output of `learner.fit`. `seed` determines all later draws."""
        if not isinstance(learner, ProgramLearner):
            raise InputError(f"A {type(learner).__name__} has no posterior over prototypes.")
        weights, encoded, losses, kl_weight, rates = learner.get_inference_state(state)
        keys = split_keys(create_root_key(seed, "diagnose", CPU), losses.shape[:1])
        with torch.no_grad():
            weights, support, losses, rates = to_cpu_float64(
                (weights, learner.head.embed_support(weights, encoded), losses, rates)
            )
        return cls(learner, weights, support, keys, losses, kl_weight, rates)

    @classmethod
    def of(cls, posterior: Posterior) -> Self:
        """Freeze the tasks of `posterior`, the output of `adapt`."""
        return cls.of_state(posterior.learner, posterior.state, posterior.seed)

    @classmethod
    def sample(
        cls, learner: Learner, source: Split, ways: int, shots: int, tasks: int = 8, seed: int = 0
    ) -> Self:
        """Adapt `learner` to the first episodes that `evaluate` would sample, and freeze them.

        Args:
            learner: A prototype learner or `EmpiricalBayes`.
            source: The split to sample from.
            ways: The number of classes per task.
            shots: The number of support images per class.
            tasks: The number of tasks.
            seed: The seed of the episodes and of all later draws.
        """
        sampler = create_episode_sampler(learner, source, EpisodeShape(ways, shots, 1))
        (state,) = map_adapted_episodes(
            learner, sampler, tasks, seed, lambda _, state, __: state, single_batch=True
        )
        return cls.of_state(learner, state, seed)

    @cached_property
    def program(self) -> Program:
        """The learner's program, with any automatic guide fitted to these tasks."""
        return bind_autoguide_state(self._unbound_program, self._automatic_guide_fit[0])

    @property
    def _unbound_program(self) -> Program:
        return self.learner.head.program

    @property
    def structure(self) -> ModelStructure:
        """The model's sites and plates."""
        return self._unbound_program.structure

    @cached_property
    def _automatic_guide_fit(self) -> tuple[AutoGuideState | None, list[Tensor]]:
        if not self.structure.autoguide_sites:
            return None, []
        return self.running(lambda: fit_autoguide(self._unbound_program, self.support, self.keys))

    def running(self, work: Callable[[], Result], purpose: RngStreamId = "guide") -> Result:
        """Return `work()`, run with these weights, no gradients and the global RNG seeded by `purpose`."""
        seed = int(derive_keys(self.keys[0], purpose))  # for distributions that take no key
        with (
            fork_seeded_rng(seed, CPU),
            torch.no_grad(),
            self.learner.head.enter_program_context(self.weights, False),
        ):
            return work()

    def guided(self, work: Callable[[], Result], purpose: RngStreamId = "guide") -> Result:
        """Fit any automatic guide, once, and return `running(work, purpose)`."""
        _ = self.program  # outside `work`, so that the fit is independent of its handlers and seed
        return self.running(work, purpose)

    @property
    def step_losses(self) -> Tensor:
        """`losses`, or the automatic guide's losses per image [task, step] if there are no inner steps."""
        if self.losses.shape[1] or not self._automatic_guide_fit[1]:
            return self.losses
        return torch.stack(self._automatic_guide_fit[1], 1) / self.support.counts.sum(1)

    @property
    def draws_at_once(self) -> int:
        """The number of draws per chunk, which bounds memory use."""
        return max(2, min(_MAX_DRAWS_PER_CHUNK, _MAX_VALUES_PER_CHUNK // self.support.loc.numel()))

    def in_chunks(self, draws: int) -> Iterator[tuple[int, int]]:
        """Split `draws` into chunks, and yield each one's size and start index (its random stream)."""
        size = self.draws_at_once
        return ((min(size, draws - start), start) for start in range(0, draws, size))

    def only(self, tasks: Tensor, salt: int = 0) -> Self:
        """Select the tasks at the indices `tasks`. The i-th gets a new key, derived from `salt + i`."""
        shared = select_by_prefix("head", get_weights(self.learner))
        weights = {
            name: value if name in shared and value.dim() == shared[name].dim() else value[tasks]
            for name, value in self.weights.items()
        }
        support = map_tensors(lambda value: value[tasks], self.support)
        keys = derive_keys(self.keys[tasks], salt + torch.arange(len(tasks)))
        rates = None if self.rates is None else self.rates[tasks]
        return replace(
            self, weights=weights, support=support, keys=keys, losses=self.losses[tasks], rates=rates
        )

    def refitted(self, support: Support) -> Self:
        """Return these tasks with another `support` of the same shape, and local parameters refitted."""
        head, weights = self.learner.head, self.weights
        support = support._replace(unadapted=None)

        def compute_loss(offsets: Weights, step: int) -> tuple[Tensor, None]:
            keys = derive_keys(self.keys, step)
            with head.enter_program_context(weights | offsets, False):
                return head.objective(self._unbound_program, support, keys, self.kl_weight), None

        def scale_gradients(gradients: Weights, state: None, step: int, _: None) -> tuple[Weights, None]:
            return gradients if self.rates is None else scale_per_task(self.rates[:, step], gradients), None

        offsets = head.create_zero_offsets(
            support.mask.shape, support.loc, support.unlabelled.mask.shape[1] if support.unlabelled else 1
        )
        # The learning rates of local parameters are the last columns.
        rates = {
            name: value[:, value.shape[1] - len(offsets) :]
            for name, value in to_cpu_float64(get_weights(self.learner.inner)).items()
        }
        for step in self.learner.inner.iterate(
            compute_loss, offsets, rates, False, scale_gradients, self.rates is not None
        ):
            offsets = step.weights
        return replace(self, weights=weights | to_cpu_float64(offsets), support=support)
