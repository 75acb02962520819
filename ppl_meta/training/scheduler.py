"""Run training loops, either one at a time or interleaved on several CUDA streams.

A training job is a coroutine: it sets up its run, yields the `TrainingLoop`, and is resumed once that loop
has finished. Everything runs in the calling thread, because Pyro's handlers are global, and because a CUDA
call from another thread would break a graph's capture.
"""

import logging
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from tqdm.contrib.logging import logging_redirect_tqdm

from ppl_meta.training.loop import TrainingLoop
from ppl_meta.training.signals import DeferredSignals
from ppl_meta.utils.allocator import retain_freed_memory
from ppl_meta.utils.distributed import PeerError

log = logging.getLogger("ppl_meta")

type TrainingCoroutine[Result] = Generator[TrainingLoop, None, Result]
StreamContext = AbstractContextManager[Any]


class _Task:
    """A `coroutine` that runs inside the context `stream`. Its log messages start with `log_prefix`."""

    loop: TrainingLoop

    def __init__(self, coroutine: TrainingCoroutine[Any], stream: StreamContext, log_prefix: str) -> None:
        self.coroutine, self.stream, self.log_prefix = coroutine, stream, log_prefix
        self.result: Any = None

    def _add_log_prefix(self, record: logging.LogRecord) -> bool:
        record.msg = f"{self.log_prefix}{record.msg}"
        return True

    @contextmanager
    def enter_context(self) -> Iterator[None]:
        log.addFilter(self._add_log_prefix)
        try:
            with self.stream:
                yield
        finally:
            log.removeFilter(self._add_log_prefix)

    def resume_coroutine(self, error: Exception | None = None) -> bool:
        """Resume the coroutine, raising any `error` in it. Return whether it yielded a loop."""
        with self.enter_context():
            try:
                self.loop = self.coroutine.throw(error) if error else next(self.coroutine)
            except StopIteration as stop:
                self.result = stop.value
                vars(self).pop("loop", None)  # frees the run's tensors
                return False
        return True


def run_training_coroutines[Result](
    coroutines: Sequence[TrainingCoroutine[Result]],
    streams: Sequence[StreamContext] = (nullcontext(),),
    has_free_memory: Callable[[], bool] = lambda: True,
) -> list[Result]:
    """Run `coroutines` in order, with at most one on each of `streams` at a time, and return their results.

    Args:
        coroutines: The training jobs. An error in a job's loop is raised inside its coroutine.
        streams: Reusable contexts, each of which makes a different stream the current one.
        has_free_memory: Returns whether another job may start beside the active ones.
    """
    tasks: list[_Task] = []
    active_tasks: deque[_Task] = deque()
    with ExitStack() as stack:
        for number, coroutine in enumerate(coroutines, 1):
            while active_tasks and (len(active_tasks) == len(streams) or not has_free_memory()):
                _advance_tasks(active_tasks)
            stream = next(item for item in streams if all(item is not task.stream for task in active_tasks))
            tasks.append(_Task(coroutine, stream, f"[{number}/{len(coroutines)}] " * (len(streams) > 1)))
            stack.callback(coroutine.close)
            if tasks[-1].resume_coroutine():
                active_tasks.appendleft(tasks[-1])
                if len(streams) > 1:  # the job's memory use is known only after its first updates
                    _advance_tasks(active_tasks, is_warm_up=True)
        while active_tasks:
            _advance_tasks(active_tasks)
    return [task.result for task in tasks]


def _advance_tasks(active_tasks: deque[_Task], is_warm_up: bool = False) -> None:
    """Run updates until a loop finishes or fails, then remove its task and complete its coroutine.

    If `is_warm_up`, return as soon as the first task's updates can overlap with others.
    """
    try:
        _interleave_updates(active_tasks, is_warm_up)
    except Exception as error:
        failed_task = active_tasks.popleft()
        _save_checkpoints([*active_tasks, failed_task] if isinstance(error, PeerError) else active_tasks)
        failed_task.resume_coroutine(error)
        return
    _save_checkpoints(active_tasks)  # signals are not deferred while a job starts or is evaluated
    if active_tasks[0].loop.is_finished:
        active_tasks.popleft().resume_coroutine()


def _interleave_updates(active_tasks: deque[_Task], is_warm_up: bool) -> None:
    """Run the updates of `active_tasks` in turn. On return or on error, the first task is the last to run."""
    with (
        DeferredSignals() as signals,
        retain_freed_memory(active_tasks[0].loop.step.device),
        logging_redirect_tqdm([log]) if log.handlers else nullcontext(),
    ):
        while not (loop := active_tasks[0].loop).is_finished:
            with active_tasks[0].enter_context():
                loop.run_iteration()
            any_signaled, any_must_stop = loop.step.process_group.all_reduce_max(
                len(signals.pending_signals), int(signals.must_stop)
            )
            if any_signaled:
                _save_checkpoints(active_tasks)
                if signals.must_stop:
                    return
                if any_must_stop:
                    raise PeerError(
                        "Another training process received a termination signal. Continue with --resume."
                    )
                signals.deliver_pending_signals()
            if loop.step.can_overlap and not loop.is_finished:
                if is_warm_up:
                    return
                active_tasks.rotate(-1)


def _save_checkpoints(tasks: Sequence[_Task]) -> None:
    for task in tasks:
        with task.enter_context():
            task.loop.save_checkpoint()
