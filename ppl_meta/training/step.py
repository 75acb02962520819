"""One meta-update, from episode sampling to the optimizer step, without host synchronization."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from operator import itemgetter

import torch
from torch import Tensor

from ppl_meta.acceleration.cuda_graph import CudaGraphRunner
from ppl_meta.acceleration.execution import Execution
from ppl_meta.acceleration.kernels.backends import get_backend_name, triton_failures
from ppl_meta.acceleration.traced_execution import TracedExecution
from ppl_meta.data import EpisodeSampler
from ppl_meta.data.prefetch import Prefetcher
from ppl_meta.data.sampler import RawBatch
from ppl_meta.inference import InnerLoop
from ppl_meta.learners.base.core import MetaLoss
from ppl_meta.learners.base.learner import Learner
from ppl_meta.models.encoders import Conv4
from ppl_meta.structures.episode import Episode
from ppl_meta.training.config import Training
from ppl_meta.training.execution_record import ExecutionRecord
from ppl_meta.training.optimizer import MetaOptimizer, OptimizerUpdate, compute_optimizer_update
from ppl_meta.utils.distributed import ProcessGroup
from ppl_meta.utils.memory import is_out_of_memory, limit_host_memory
from ppl_meta.utils.metrics import compute_correctness
from ppl_meta.utils.parameters import Weights, get_weights
from ppl_meta.utils.random import create_root_key, derive_keys, fork_seeded_rng, split_keys
from ppl_meta.utils.trees import map_tensors


def compute_meta_gradient(
    learner: Learner, episode: Episode, execution: Execution
) -> tuple[MetaLoss, Weights]:
    """Return the meta-loss of `learner` on the batch `episode`, and each trainable weight's gradient."""
    return _create_gradient_function(learner, execution)(episode)


def _create_gradient_function(
    learner: Learner, execution: Execution
) -> Callable[[Episode], tuple[MetaLoss, Weights]]:
    weights = {name: value.detach() for name, value in get_weights(learner).items()}
    trainable = [name for name, value in learner.named_parameters() if value.requires_grad]
    region = (
        _compute_loss_and_gradients if learner.repeats_regions else execution(_compute_loss_and_gradients)
    )
    return partial(region, learner, weights, trainable, execution)


def _compute_loss_and_gradients(
    learner: Learner, weights: Weights, trainable: list[str], execution: Execution, episode: Episode
) -> tuple[MetaLoss, Weights]:
    leaves = {name: weights[name].detach().requires_grad_() for name in trainable}
    with torch.enable_grad():
        result = learner.meta_loss(weights | leaves, episode, execution)
        if leaves and result.loss.requires_grad:
            gradients = torch.autograd.grad(result.loss, list(leaves.values()), materialize_grads=True)
        else:  # the loss reads no trainable weight
            gradients = tuple(torch.zeros_like(leaf) for leaf in leaves.values())
    return result._replace(loss=result.loss.detach()), dict(zip(trainable, gradients, strict=True))


def _derive_task_keys(root_key: Tensor, counter: Tensor, task_count: int) -> Tensor:
    return split_keys(derive_keys(root_key, counter), (task_count,))


def _flatten_chunk_results(
    result: MetaLoss, labels: Tensor, gradients: list[Tensor], fraction: float
) -> Tensor:
    """Concatenate a chunk's loss, accuracy, buffers and `gradients`, scaled by `fraction`."""
    accuracy = compute_correctness(
        result.log_probs, labels if result.labels is None else result.labels
    ).mean()
    values = result.loss, accuracy, *result.buffers.values(), *gradients
    return torch.cat([value.flatten() for value in values]) * fraction


def _compute_update_and_state(
    training: Training, groups: tuple[tuple[int, float], ...], mean: Tensor, state: list[Tensor]
) -> tuple[OptimizerUpdate, list[Tensor]]:
    """Return the optimizer update and the next `state`.

    Args:
        training: The training settings.
        groups: The element count and the peak learning rate of each parameter group.
        mean: The batch mean of the loss, accuracy, buffers and gradients, concatenated.
        state: The iteration counter, the metric totals, the count of applied updates, and the buffers.
    """
    counter, totals, applied_count, *buffers = state
    sizes = [2, *(buffer.numel() for buffer in buffers)]
    metrics, *new_buffers, gradient = mean.split([*sizes, len(mean) - sum(sizes)])
    update = compute_optimizer_update(
        training, groups, gradient, counter, mean[: sum(sizes)].sum().isfinite()
    )
    is_finite = update.found_inf == 0
    increments = torch.cat(
        [
            torch.cat([metrics, update.gradient_norm[None]]).where(is_finite, 0),
            torch.stack([is_finite, ~is_finite]),
        ]
    )
    buffers = [new.view_as(old).where(is_finite, old) for new, old in zip(new_buffers, buffers, strict=True)]
    return update, [counter + 1, totals + increments.to(totals), applied_count + is_finite, *buffers]


@contextmanager
def enable_cudnn_benchmark() -> Iterator[None]:
    """Enable cuDNN autotuning inside the context, leaving the other cuDNN flags unchanged."""
    was_enabled, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = was_enabled


class TrainingStep:
    """A callable that makes one meta-update. It skips an update whose loss or gradient is not finite.

    The batch is sharded across processes, and each shard is split into chunks of `tasks_at_once` tasks. The
    chunks' losses, gradients and running statistics are averaged in one flat tensor.

    Args:
        learner: A built learner, which is updated in place.
        sampler: The sampler of training episodes.
        training: The training settings.
        execution: Runs the step's regions eagerly, traced or compiled.
        process_group: The distributed process group. Defaults to a single process.
    """

    def __init__(
        self,
        learner: Learner,
        sampler: EpisodeSampler,
        training: Training,
        execution: Execution,
        process_group: ProcessGroup | None = None,
    ) -> None:
        self.learner, self.sampler, self.training, self.execution = learner, sampler, training, execution
        self.device = device = learner.updates.device
        self.process_group = process_group or ProcessGroup()
        self.task_slice = self.process_group.get_task_slice(training.tasks)
        self.task_chunk_size = training.tasks_at_once
        self.optimizer = MetaOptimizer(learner, training, device)
        execution.runtime_scalars[training] = self.optimizer.schedule_scalars
        execution.runtime_scalars[learner] = {  # `higher` multiplies by the negated rate
            -module.rate for module in learner.modules() if isinstance(module, InnerLoop)
        }
        self.completed_iterations, self._is_chunk_size_tuned = 0, False
        self._iteration_counter = torch.zeros((), dtype=torch.int64, device=device)
        self._metric_totals = torch.zeros(5, device=device)
        self._root_key = create_root_key(training.seed, "train", device)
        self._uses_global_rng = False
        self._flat_mean = torch.empty(0)
        self._buffer_names: list[str] = []
        self._prefetcher = None if sampler.is_on_device else Prefetcher(self._fetch_batch, device)
        self._graph_runners: list[CudaGraphRunner] = []
        if self.process_group.world_size > 1:  # the all-reduce cannot be captured
            self._phases = [
                *self._wrap_in_cuda_graph(self._accumulate_gradients),
                self._all_reduce_gradients,
                *self._wrap_in_cuda_graph(self._apply_update),
            ]
        else:
            self._phases = self._wrap_in_cuda_graph(self._accumulate_gradients, self._apply_update)

    def _wrap_in_cuda_graph(self, *phases: Callable[[], None]) -> list[Callable[[], None]]:
        """Return `phases` as a single CUDA graph runner, or unchanged if they cannot be captured."""
        execution = self.execution
        if self.device.type != "cuda" or not isinstance(execution, TracedExecution):
            return list(phases)

        def run_phases() -> None:
            for phase in phases:
                phase()

        self._graph_runners.append(
            CudaGraphRunner(run_phases, self.device, lambda: execution.is_fully_traced)
        )
        return [self._graph_runners[-1]]

    def release_graphs(self) -> None:
        """Free the memory of the CUDA graphs. Later updates capture them again."""
        for runner in self._graph_runners:
            runner.release_graph()

    def __call__(self) -> None:
        if self.execution.load_compiled_stages():
            self.release_graphs()
        if self._prefetcher:
            self._prefetcher.stage_batch(self.completed_iterations)
        with enable_cudnn_benchmark():
            if not self._is_chunk_size_tuned:
                self._tune_chunk_size()
            with self._fork_iteration_rng():
                for phase in self._phases:
                    phase()
                if self.device.type == "cuda":  # seeding resets the offset, and any draw advances it
                    self._uses_global_rng = torch.cuda.default_generators[self.device.index].get_offset() > 0
        self.completed_iterations += 1

    @property
    def can_overlap(self) -> bool:
        """Whether other runs may launch their updates while the latest one is still executing.

        On a GPU this requires a CUDA graph, as Python limits any other step. The graph must not draw from
        PyTorch's generator, whose seed all graphs read from the same device memory.
        """
        is_captured = len(self._graph_runners) == 1 and self._graph_runners[0].graph is not None
        return self.device.type != "cuda" or (is_captured and not self._uses_global_rng)

    def _fork_iteration_rng(self) -> AbstractContextManager[None]:
        iteration_seed = self.training.seed * 1_000_003 + self.completed_iterations
        seed = iteration_seed * self.process_group.world_size + self.process_group.rank
        return fork_seeded_rng(seed % 2**32, self.device)

    def _tune_chunk_size(self) -> None:
        """Halve `task_chunk_size` until one chunk's gradient fits in memory in every process."""
        should_limit_memory = self.device.type == "cpu" and not isinstance(self.execution, TracedExecution)
        while len((episode := self.split_into_chunks(self._sample_next_episode())[0]).keys) > 1:
            try:
                with (
                    self._fork_iteration_rng(),
                    limit_host_memory(self.process_group.world_size)
                    if should_limit_memory
                    else nullcontext(),
                ):
                    compute_meta_gradient(self.learner, episode, self.execution)
                break
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                self.task_chunk_size = math.ceil(len(episode.keys) / 2)
        min_chunk_size = -self.process_group.all_reduce_max(-(self.task_chunk_size or self.training.tasks))[0]
        self.task_chunk_size = min_chunk_size if min_chunk_size < self.training.tasks else None
        self._is_chunk_size_tuned = True

    @property
    def execution_info(self) -> ExecutionRecord:
        """How the latest update was executed."""
        execution, dtype = self.execution, self.execution.convolution_dtype or self.learner.updates.dtype
        has_conv4 = any(isinstance(module, Conv4) for module in self.learner.modules())
        kernels = get_backend_name(execution.kernels and has_conv4 and dtype != torch.float64, self.device)
        failures = [
            *(runner.failure_reason for runner in self._graph_runners),
            has_conv4 and triton_failures.get(self.device),
        ]
        return ExecutionRecord(
            device=str(self.device),
            mode="traced"
            if isinstance(execution, TracedExecution) and not execution.fused_stage_count
            else execution.mode,
            compiling=isinstance(execution, TracedExecution) and execution.is_compiling,
            captured=bool(self._graph_runners) and all(runner.graph for runner in self._graph_runners),
            kernels="PyTorch" if kernels == "Numba" and dtype != torch.float32 else kernels,
            precision=str(dtype).removeprefix("torch."),
            processes=self.process_group.world_size,
            tasks_at_once=self.task_chunk_size,
            shortfalls=[*execution.fallback_reasons, *(failure for failure in failures if failure)],
        )

    def _fetch_batch(self, iteration: int) -> RawBatch:
        root_key = create_root_key(self.training.seed, "train", torch.device("cpu"))
        keys = _derive_task_keys(root_key, torch.tensor(iteration), self.training.tasks)
        return self.sampler.fetch_batch(keys[self.task_slice])

    def sample_episode(self, counter: Tensor) -> Episode:
        """Sample this process's tasks for update `counter`."""
        return self._sample_tasks(self._root_key, counter, None)

    def _sample_tasks(self, root_key: Tensor, counter: Tensor, raw_batch: RawBatch | None) -> Episode:
        # `root_key` is an argument, so that all seeds share the compiled stage.
        keys = _derive_task_keys(root_key, counter, self.training.tasks)
        return self.sampler.sample_episode(keys[self.task_slice], raw_batch)

    @torch.no_grad()
    def _sample_next_episode(self) -> Episode:
        raw_batch = self._prefetcher.buffers if self._prefetcher else None
        return self.execution(self._sample_tasks)(self._root_key, self._iteration_counter, raw_batch)

    def split_into_chunks(self, episode: Episode) -> list[Episode]:
        """Split `episode` along the task dimension into chunks of `task_chunk_size`."""
        size = self.task_chunk_size or len(episode.keys)
        return [
            map_tensors(itemgetter(slice(start, start + size)), episode)
            for start in range(0, len(episode.keys), size)
        ]

    @torch.no_grad()
    def _accumulate_gradients(self) -> None:
        compute_gradients = _create_gradient_function(self.learner, self.execution)
        for index, episode in enumerate(self.split_into_chunks(self._sample_next_episode())):
            result, gradients = compute_gradients(episode)
            ordered_gradients = [gradients[name] for name in self.optimizer.weights]
            fraction = len(episode.keys) / self.training.tasks
            contribution = self.execution(_flatten_chunk_results)(
                result, episode.labels, ordered_gradients, fraction
            )
            if not len(self._flat_mean):  # allocated once, as two CUDA graphs may share its address
                self._flat_mean, self._buffer_names = torch.empty_like(contribution), list(result.buffers)
            (self._flat_mean.add_ if index else self._flat_mean.copy_)(contribution)

    def _all_reduce_gradients(self) -> None:
        self.process_group.all_reduce(self._flat_mean)

    @torch.no_grad()
    def _apply_update(self) -> None:
        state = [
            self._iteration_counter,
            self._metric_totals,
            self.learner.updates,
            *map(self.learner.get_buffer, self._buffer_names),
        ]
        update, values = self.execution(_compute_update_and_state)(
            self.training, self.optimizer.group_sizes_and_rates, self._flat_mean, state
        )
        self.optimizer.step(update)
        self.learner.project()
        for old, new in zip(state, values, strict=True):
            old.copy_(new)

    @property
    def latest_loss_and_gradient(self) -> tuple[Tensor, Tensor]:
        """The latest update's loss, and its gradient before clipping."""
        gradient_size = sum(group.numel for group in self.optimizer.parameter_groups)
        return self._flat_mean[0], self._flat_mean[len(self._flat_mean) - gradient_size :]

    def pop_metrics(self) -> dict[str, float | None]:
        """Return and reset the mean metrics of the applied updates, and the count of skipped ones."""
        *sums, applied_count, skipped_count = self._metric_totals.tolist()
        self._metric_totals.zero_()
        means = (total / applied_count if applied_count else None for total in sums)
        metrics = dict(zip(("loss", "accuracy", "gradient_norm"), means, strict=True))
        return metrics | {"learning_rate": self.optimizer.learning_rate, "skipped": int(skipped_count)}

    def restore_state(self, completed_iterations: int, optimizer_state: Weights) -> None:
        """Continue after `completed_iterations` updates, with `optimizer_state`."""
        self.completed_iterations = completed_iterations
        self._iteration_counter.fill_(completed_iterations)
        self.optimizer.load_state_dict(optimizer_state)
