"""Meta-train a learner on a data set."""

import logging
from contextlib import ExitStack, closing
from os import PathLike
from typing import Any

import torch

from ppl_meta.acceleration.devices import (
    MIN_ITERATIONS_FOR_TRACING,
    create_training_execution,
    resolve_device,
)
from ppl_meta.data import Dataset, EpisodeSampler, Split
from ppl_meta.errors import DivergenceError, InputError
from ppl_meta.evaluation.features import create_episode_sampler
from ppl_meta.learners.base.learner import Learner
from ppl_meta.learners.prototype import PrototypeLearner
from ppl_meta.training.checkpoint import Checkpointer, get_stored_training_settings
from ppl_meta.training.config import Training
from ppl_meta.training.loop import MetricsCallback, TrainingLoop
from ppl_meta.training.preparation import (
    add_shot_and_label_variation,
    get_inherited_class_split,
    inherit_preprocessing,
    initialize_encoder,
    prepare_dataset,
)
from ppl_meta.training.run import Run
from ppl_meta.training.run_directory import LAST_CHECKPOINT_FILE, RunDirectory
from ppl_meta.training.scheduler import TrainingCoroutine, run_training_coroutines
from ppl_meta.training.serialization.migrations import upgrade_optimizer_state, upgrade_weights
from ppl_meta.training.serialization.networks import restore_definitions
from ppl_meta.training.standardization import measure_standardization
from ppl_meta.training.step import TrainingStep
from ppl_meta.training.tensorboard import open_tensorboard_callback
from ppl_meta.training.validation import VALIDATION_SKIPPED_KEY
from ppl_meta.training.whitening import initialize_whitening
from ppl_meta.utils.distributed import init_process_group, is_main_process
from ppl_meta.utils.memory import wrap_oom_errors

log = logging.getLogger("ppl_meta")

_MEMORY_OPTIONS = "queries, ways, shots, inner.steps or image_size, or set tasks_at_once or inner.order=1"


def meta_train(
    learner: Learner,
    dataset: Dataset,
    out: str | PathLike[str] | None = None,
    *,
    resume: bool = False,
    init: str | PathLike[str] | None = None,
    device: str | torch.device = "auto",
    progress: bool = True,
    callback: MetricsCallback | None = None,
    tensorboard: bool = False,
    method: str | None = None,
    calibrate: bool = True,
    **settings: Any,
) -> Run:
    """Train `learner` in place, and load the weights of its best validation.

    Args:
        learner: The learner to train.
        dataset: The data. Training episodes come from its `train` split, and validation episodes from `val`.
        out: The run directory. By default nothing is stored.
        resume: Whether to continue the run in `out`.
        init: The directory of a run whose encoder initializes this one.
        device: A device such as "cpu" or "cuda:1", or "auto" for a GPU if one is available.
        progress: Whether to show a progress bar.
        callback: A function to call with each metrics record.
        tensorboard: Whether to also write the metrics to `out`/tensorboard.
        method: A name to record with the run. It has no other effect.
        calibrate: Whether to fit the calibration now. If false, a stored run is calibrated when first loaded.
        **settings: Any fields of `Training`.

    Returns:
        The run, with `learner`, its configuration and its metrics.

    Raises:
        InputError: If a setting is invalid, or `out` holds a run that cannot be resumed with these arguments.
        DivergenceError: If most recent updates, or all validations, are not finite.
    """
    coroutine = create_training_coroutine(
        learner,
        dataset,
        out,
        settings,
        resume=resume,
        init=init,
        device=device,
        progress=progress,
        callback=callback,
        tensorboard=tensorboard,
        method=method,
        calibrate=calibrate,
    )
    return run_training_coroutines([coroutine])[0]


def create_training_coroutine(
    learner: Learner,
    dataset: Dataset,
    out: str | PathLike[str] | None,
    settings: dict[str, Any],
    *,
    resume: bool,
    init: str | PathLike[str] | None,
    device: str | torch.device,
    method: str | None,
    calibrate: bool,
    progress: bool = True,
    callback: MetricsCallback | None = None,
    tensorboard: bool = False,
) -> TrainingCoroutine[Run]:
    """Return `meta_train` with these arguments as a coroutine for `run_training_coroutines`."""
    if out is None and (resume or tensorboard):
        raise InputError(f"{'resume' if resume else 'tensorboard'} requires a run directory, `out`.")
    run_directory = None if out is None else RunDirectory(out)
    if run_directory and resume and not run_directory.has_run:
        log.info("%s holds no run yet, so training starts from the beginning", out)
        resume = False
    resumed_config = run_directory.read_config() if run_directory and resume else None
    stored_settings = get_stored_training_settings(resumed_config) if resumed_config else {}
    if run_directory and resumed_config and run_directory.has_file(LAST_CHECKPOINT_FILE):
        restore_definitions(learner, resumed_config.pretrained)
    elif (init_path := resumed_config.init if resumed_config else init) is not None:
        inherit_preprocessing(learner, dataset, RunDirectory(init_path).read_config())
    if resumed_config:
        learner.framing = resumed_config.data.framing
    training, target_device = Training.checked(stored_settings | settings), resolve_device(device)
    dataset = dataset.keeping(get_inherited_class_split(run_directory if resume else None, init))
    dataset = prepare_dataset(learner, dataset, training, resumed_config)
    dataset.train.check(training.episode_shape)
    Split.check(*dataset.val.fitted(training.validation_shape), " Lower ways, or set validation_ways.")
    learner.build(dataset.train.image_shape, training.seed, training.ways).to(target_device)
    if (class_count := learner.settings.get("classes")) and class_count < len(dataset.train.classes):
        raise InputError(
            f"classes is {class_count}, but the training split has {len(dataset.train.classes)} classes."
        )
    learner.check_trainable(training.episode_shape)
    learner.trains_on(training.validation_shape)
    learner.framing, learner.calibration = dataset.train.framing, None
    checkpointer = Checkpointer(
        run_directory, learner, dataset, training, method, None if init is None else str(init)
    )

    with ExitStack() as stack:
        process_group = stack.enter_context(init_process_group(target_device))
        stack.enter_context(wrap_oom_errors("Training", _MEMORY_OPTIONS))
        if run_directory and is_main_process():
            stack.enter_context(run_directory.acquire_write_lock())
        if run_directory and not resume:
            run_directory.require_no_run()
        checkpoint = checkpointer.restore_last_checkpoint() if resume else None
        if checkpoint is None:
            initialize_encoder(learner, checkpointer.config, dataset)
        train_sampler = create_episode_sampler(
            learner, dataset.train, training.episode_shape, training.augment
        )
        if training.unlabelled:
            learner.require_unlabelled()
        train_sampler = add_shot_and_label_variation(train_sampler, training).with_unlabelled(
            training.unlabelled
        )
        val_sampler = create_episode_sampler(learner, dataset.val, training.validation_shape)
        if checkpoint is None:
            initialize_whitening(learner, train_sampler, val_sampler, is_pretrained=init is not None)
        mode = "traced" if _should_trace_on_cpu(learner, train_sampler, training) else training.execution
        execution = stack.enter_context(
            closing(create_training_execution(mode, training.precision, training.iterations, target_device))
        )
        step = TrainingStep(learner, train_sampler, training, execution, process_group)
        if checkpoint is not None:
            step.restore_state(
                checkpoint.iteration, upgrade_optimizer_state(checkpoint.optimizer_state, learner)
            )
        iteration = step.completed_iterations
        if process_group.all_reduce_max(iteration, -iteration) != [iteration, -iteration]:  # max and -min
            raise InputError(
                f"The processes found different checkpoints in {out}. They must share that directory."
            )
        process_group.broadcast(list(learner.state_dict().values()))
        callbacks = [callback] if callback and is_main_process() else []
        if run_directory and tensorboard and is_main_process():
            callbacks.append(
                stack.enter_context(open_tensorboard_callback(run_directory.path / "tensorboard", iteration))
            )
        # Validating on clean labels would select the weights that are least robust to label noise.
        selection_sampler = (
            add_shot_and_label_variation(val_sampler, training) if training.most_label_noise else val_sampler
        )
        progress = progress and is_main_process()
        with closing(TrainingLoop(step, selection_sampler, checkpointer, callbacks, progress)) as loop:
            yield loop
        if checkpointer.best_weights is not None:
            learner.load_state_dict(upgrade_weights(checkpointer.best_weights, learner))
        elif not any(VALIDATION_SKIPPED_KEY in record for record in checkpointer.history):
            raise DivergenceError("Every validation gave NaN predictions. Lower inner.rate or learning_rate.")
        run = Run(
            learner,
            checkpointer.config,
            checkpointer.history,
            run_directory.path if run_directory else None,
            lambda: dataset,
        )
        if checkpointer.best_weights is None:
            return run
        if isinstance(learner, PrototypeLearner) and learner.standardise:
            measure_standardization(learner, val_sampler, training.validation_episodes)
            checkpointer.update_best_checkpoint(run.best_validation["iteration"])
        if calibrate:
            run.calibrate(lambda: val_sampler, checkpointer.writable_directory, progress)
    return run


def _should_trace_on_cpu(learner: Learner, sampler: EpisodeSampler, training: Training) -> bool:
    """Return whether "auto" means "traced", as Pyro's handlers dominate an automatic guide's update."""
    return (
        training.execution == "auto"
        and training.iterations >= MIN_ITERATIONS_FOR_TRACING
        and learner.updates.is_cpu
        and (not sampler.has_images or bool(sampler.source.framing.features))
        and isinstance(learner, PrototypeLearner)
        and bool(learner.head.program.structure.autoguide_sites)
    )
