"""The contract that every part must satisfy, checked in float64 on a tiny learner."""

import tempfile
from dataclasses import replace
from typing import Any

import pyro
import torch
from torch import Tensor
from torch.testing import assert_close

from ppl_meta.acceleration.execution import Execution, Region
from ppl_meta.acceleration.traced_execution import TracedExecution
from ppl_meta.component.base import Part
from ppl_meta.component.user_code import IN_MEMORY_MODULE, UserCode
from ppl_meta.data import Dataset, EpisodeSampler, Split
from ppl_meta.inference import InnerLoop, OuterObjective
from ppl_meta.inference.inspection import create_example_support
from ppl_meta.inference.predictive import create_predictive
from ppl_meta.learners.prototype import PrototypeLearner
from ppl_meta.models.embedding import GaussianEmbedding
from ppl_meta.models.encoders import Conv4
from ppl_meta.structures.episode import Episode, EpisodeShape
from ppl_meta.structures.gaussians import Gaussians, Support
from ppl_meta.testing.latents import check_latents
from ppl_meta.training.meta_training import meta_train
from ppl_meta.training.run import load_run
from ppl_meta.training.specs import serialize_setting
from ppl_meta.training.step import compute_meta_gradient
from ppl_meta.utils.parameters import get_weights, select_by_prefix
from ppl_meta.utils.random import (
    create_root_key,
    derive_keys,
    fork_seeded_rng,
    sample_normal,
    sample_uniform,
    split_keys,
)
from ppl_meta.utils.trees import map_tensors

_CPU, _IMAGE_SHAPE, _LATENT_SIZE, _UNLABELED_COUNT = torch.device("cpu"), (1, 16, 16), 4, 3


def _create_random_split(name: str, side_size: int) -> Split:
    images = (256 * sample_uniform(create_root_key(0, name, _CPU), (24, *_IMAGE_SHAPE))).byte()
    split = Split.of_images(name, images, tuple(f"{name}{index}" for index in range(4)), (6,) * 4)
    return (
        replace(split, side=sample_normal(create_root_key(1, name, _CPU), (4, side_size)))
        if side_size
        else split
    )


def _sample_episode(learner: PrototypeLearner, seed: int = 0) -> Episode:
    split = _create_random_split("train", learner.side_size)
    sampler = EpisodeSampler(split, EpisodeShape(3, 2, 2), _CPU, torch.float64)
    return sampler.with_unlabelled(int(learner.reads_unlabelled)).sample_episode(
        split_keys(create_root_key(seed, "episode", _CPU), (2,))
    )


def _sample_noise_like(reference: Tensor, name: str, seed: int) -> Tensor:
    return sample_normal(create_root_key(seed, name, _CPU), reference.shape).to(reference)


class _TracedHead(TracedExecution):
    """Traces only the head's regions. The encoder is not under test and is slow to trace."""

    def __call__(self, region: Region, *, order: int = 1) -> Region:
        is_head_region = region.__name__ in ("compute_support_loss", "compute_query_loss", "embed_features")
        return super().__call__(region, order=order) if is_head_region else region


class PartContract:
    """Contract checks for a part. Subclass this in a test file and implement `parts` to run them all."""

    def parts(self) -> dict[str, Any]:
        """Return keyword arguments for `PrototypeLearner`: the part under test and any others it needs."""
        raise NotImplementedError

    def _create_unbuilt_learner(self) -> PrototypeLearner:
        default_parts: dict[str, Any] = {
            "encoder": Conv4(width=4),
            "embedding": GaussianEmbedding(_LATENT_SIZE),
        }
        learner = PrototypeLearner(**(default_parts | self.parts())).build(_IMAGE_SHAPE)
        if not learner.head.program.structure.autoguide_sites:
            default_parts["inner"] = InnerLoop(2, 0.02)
        elif not learner.head.local_param_names:  # the automatic guide's own steps are differentiated
            default_parts |= {
                "inner": InnerLoop(0),
                "outer": learner.head.outer
                if learner.head.program.structure.shared_sites
                else OuterObjective(),
            }
        return PrototypeLearner(**(default_parts | self.parts())).double()

    def _create_perturbed_learner(self, seed: int = 0) -> PrototypeLearner:
        """Create a learner with noise from `seed` added to its weights, since zeros can hide a bug."""
        learner = self._create_unbuilt_learner().build(_IMAGE_SHAPE)
        with torch.no_grad():
            for name, weight in learner.named_parameters():
                weight.add_(0.1 * _sample_noise_like(weight, name, seed))
        return learner

    def _compute_outputs(
        self, learner: PrototypeLearner, support: Support, keys: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the inner loss [task] on `support`, and fixed queries' log-probs [task, query, class]."""
        head, weights = learner.head, select_by_prefix("head", get_weights(learner))
        weights |= head.create_zero_offsets(support.mask.shape, support.loc, _UNLABELED_COUNT)
        queries = create_example_support(1, 2, 2, support.loc.shape[-1], support.loc, seed=9).images
        queries = Gaussians(*(values.expand(support.tasks, -1, -1) for values in queries))

        with fork_seeded_rng(0, _CPU), head.enter_program_context(weights, training=True), torch.no_grad():
            loss = head.objective(head.program, support, keys, 1.0)
            return loss, create_predictive(head.program, support, keys, 4).compute_log_probs(queries)

    def _create_support(
        self, learner: PrototypeLearner, tasks: int, ways: int, shots: int
    ) -> tuple[Support, Tensor]:
        latent, side = learner.head.embedding.latent, learner.side_size
        support = create_example_support(
            tasks, ways, shots, latent, learner.updates, 0, side, _UNLABELED_COUNT
        )
        return support._replace(unadapted=None), derive_keys(torch.arange(tasks), "task")

    def test_shapes(self) -> None:
        """Check that any number of tasks, ways and shots gives a finite loss and normalized probabilities."""
        learner, initial_param_names = self._create_perturbed_learner(), set(pyro.get_param_store())
        for tasks, ways, shots in ((1, 2, 1), (2, 5, 3), (3, 3, 1)):
            loss, log_probs = self._compute_outputs(
                learner, *self._create_support(learner, tasks, ways, shots)
            )
            assert loss.shape == (tasks,) and loss.isfinite().all(), f"the loss is {loss}"
            assert_close(log_probs.exp().sum(-1), torch.ones(tasks, 4).double())
            assert log_probs.shape[-1] == ways
        assert set(pyro.get_param_store()) == initial_param_names, (
            "the part wrote to Pyro's global parameter store"
        )

    def test_masks(self) -> None:
        """Check that the results depend on neither the amount of padding nor its values."""
        learner = self._create_perturbed_learner()
        support, keys = self._create_support(learner, 2, 3, 4)
        mask = torch.arange(4) < torch.tensor([[3, 1, 2], [1, 1, 3]])[..., None]
        loc, var = (values.where(mask[..., None], values + 5) for values in (support.loc, support.var))
        truncated = support._replace(
            loc=support.loc[:, :, :3], var=support.var[:, :, :3], mask=mask[:, :, :3]
        )
        assert_close(
            self._compute_outputs(learner, support._replace(loc=loc, var=var, mask=mask), keys),
            self._compute_outputs(learner, truncated, keys),
            msg="padding changes the result; use support.mask, or a reduction like support.class_mean",
        )

    def test_tasks_are_independent(self) -> None:
        """Check that a task's results do not depend on the other tasks in the batch."""
        learner = self._create_perturbed_learner()
        support, keys = self._create_support(learner, 3, 3, 2)
        loc = torch.cat([support.loc[:1], 2 * support.loc[1:] + 1])
        before, after = (
            self._compute_outputs(learner, batch, keys) for batch in (support, support._replace(loc=loc))
        )
        assert_close(
            [output[0] for output in before],
            [output[0] for output in after],
            msg="one task's result depends on another",
        )

    def test_latents(self) -> None:
        """Check that each latent affects an observation, and that its guide depends on the support set."""
        learner = self._create_perturbed_learner()
        episodes = [_sample_episode(learner, seed) for seed in (0, 1)]
        check_latents(learner, [episode.support for episode in episodes], episodes[0].keys)

    def test_gradients(self) -> None:
        """Check that each of the part's weights has a nonzero meta-gradient matching finite differences."""
        learner = self._create_perturbed_learner()
        episode = _sample_episode(learner)
        learner.check_trainable(EpisodeShape(3, 2, 2))
        weights = get_weights(learner)

        def compute_loss(perturbed_weights: dict[str, Tensor]) -> Tensor:
            with fork_seeded_rng(0, _CPU):
                return learner.meta_loss(weights | perturbed_weights, episode, Execution()).loss.detach()

        with fork_seeded_rng(0, _CPU):
            _, gradients = compute_meta_gradient(learner, episode, Execution())
        part_weight_names = [
            name for name in gradients if not name.startswith(("backbone.", "head.embedding."))
        ]
        for name in part_weight_names:
            assert gradients[name].abs().max() > 1e-13, f"the meta-gradient of {name} is zero"
        # First-order adaptation and the support ELBO detach some values by design.
        if learner.inner.order == 2 and not learner.head.outer.support_elbo:
            for group in [list(gradients), *([name] for name in part_weight_names)]:
                direction = {name: _sample_noise_like(weights[name], name, 1) for name in group}
                loss_above, loss_below = (
                    compute_loss({name: weights[name] + epsilon * step for name, step in direction.items()})
                    for epsilon in (1e-7, -1e-7)
                )
                slope = sum((gradients[name] * step).sum() for name, step in direction.items())
                message = f"the meta-gradient of {group[-1]} differs from finite differences"
                assert_close(slope, (loss_above - loss_below) / 2e-7, rtol=1e-4, atol=1e-7, msg=message)

    def test_tracing(self) -> None:
        """Check that the part can be traced, and that the trace is valid for other images and weights."""
        learner, execution = self._create_perturbed_learner(), _TracedHead()
        compute_meta_gradient(learner, _sample_episode(learner), execution)
        assert execution.is_fully_traced, "the part cannot be traced; the log gives the reason"
        learner.load_state_dict(self._create_perturbed_learner(seed=1).state_dict())
        with fork_seeded_rng(0, _CPU):
            replayed = compute_meta_gradient(learner, _sample_episode(learner, 1), execution)
        with fork_seeded_rng(0, _CPU):
            assert_close(replayed, compute_meta_gradient(learner, _sample_episode(learner, 1), Execution()))

    def test_device(self) -> None:
        """Check that all tensors are created on the inputs' device, with "meta" in place of CUDA."""
        learner = self._create_perturbed_learner()
        support, keys = self._create_support(learner, 2, 3, 2)
        self._compute_outputs(learner, support, keys)
        meta_support = map_tensors(lambda values: values.to("meta"), support)
        assert all(
            value.is_meta
            for value in self._compute_outputs(learner.to("meta"), meta_support, keys.to("meta"))
        )

    def test_save_and_load(self) -> None:
        """Check that a trained run gives identical predictions after it is saved and loaded."""
        example = self._create_perturbed_learner()
        train, val, test = (
            _create_random_split(name, example.side_size) for name in ("train", "val", "test")
        )
        dataset, episode = Dataset("random", train, val, test), _sample_episode(example)
        settings: dict[str, Any] = {
            "ways": 3,
            "shots": 2,
            "queries": 1,
            "iterations": 2,
            "validation_episodes": 2,
        }
        with tempfile.TemporaryDirectory() as run_directory:
            trained = meta_train(
                self._create_unbuilt_learner(),
                dataset,
                run_directory,
                device="cpu",
                progress=False,
                **settings,
            ).learner
            is_importable = IN_MEMORY_MODULE not in str(serialize_setting(trained, UserCode()))
            loaded = load_run(
                run_directory,
                device="cpu",
                trust_code=True,
                learner=None if is_importable else self._create_unbuilt_learner(),
            )
        images, side = episode.support.images[0, :6], episode.support.side
        before, after = (
            learner.adapt(images, [0, 0, 1, 1, 2, 2], side=None if side is None else side[0]).predict(
                episode.query[0]
            )
            for learner in (trained, loaded.learner)
        )
        assert_close(after, before, rtol=0, atol=0, msg="the reloaded run predicts differently")


def check_part(part: Part, **others: Any) -> None:
    """Run every check of `PartContract` on one part.

    Args:
        part: The prior, guide, likelihood, program or other part to check.
        **others: Additional keyword arguments for `PrototypeLearner`, such as parts that `part` requires.

    Raises:
        AssertionError: If a check fails.
    """

    class Contract(PartContract):
        def parts(self) -> dict[str, Any]:
            return {part.kind: part, **others}

    for name in vars(PartContract):
        if name.startswith("test_"):
            getattr(Contract(), name)()
