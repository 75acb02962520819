"""Train a named method from a settings dictionary, as the command line does."""

from collections.abc import Mapping
from functools import cache
from os import PathLike
from typing import Any, cast

from ppl_meta.acceleration.devices import resolve_device
from ppl_meta.component.settings import get_signature_parameters
from ppl_meta.component.user_code import UserCode
from ppl_meta.data import Dataset, load_dataset
from ppl_meta.data.custom import load_dataset_from_files
from ppl_meta.data.dataset import CUSTOM_DATASET_NAME, IN_MEMORY_DATASET_NAME
from ppl_meta.data.feature_files import is_feature_file
from ppl_meta.data.files import resolve_existing_path
from ppl_meta.data.side_information_files import read_side_information
from ppl_meta.errors import InputError
from ppl_meta.learners.presets.features import FEATURE_DATASET_NAME
from ppl_meta.learners.presets.request import PresetRequest
from ppl_meta.learners.presets.settings import ALL_CLASSES
from ppl_meta.registry import REGISTRY
from ppl_meta.training.config import Training
from ppl_meta.training.meta_training import meta_train
from ppl_meta.training.methods import PRETRAIN_METHOD, create_learner_from_settings, get_method_settings
from ppl_meta.training.preparation import get_inherited_class_split
from ppl_meta.training.run import Run
from ppl_meta.training.run_directory import LAST_CHECKPOINT_FILE, RunDirectory
from ppl_meta.training.serialization.networks import NetworkDefinitions, insert_definitions
from ppl_meta.training.specs import merge_settings

CUSTOM_DATASET_METHOD = "joint-prototypes"


def train_method(
    method: str | None,
    dataset: str | Dataset | None,
    out: str | PathLike[str] | None = None,
    settings: Mapping[str, Any] | None = None,
    *,
    data: str | PathLike[str] | Dataset | None = None,
    resume: bool = False,
    trust_code: bool = False,
    device: str = "auto",
    **options: Any,
) -> Run:
    """Train a named method with its preset for a data set, as `ppl-meta train` does.

    Args:
        method: A built-in name, such as "abpml". For a custom data set, None means "joint-prototypes".
        dataset: A built-in name, a `Dataset`, or None for the files at `data`.
        out: The run directory. By default nothing is stored.
        settings: Overrides of the preset, nested as in a configuration file. Any code that they reference is
            imported.
        data: The path of custom images or features, or of a local copy of `dataset`.
        resume: Whether to continue the run in `out`. Omitted arguments are then read from the run.
        trust_code: Whether to import code that only the resumed run references.
        device: A device such as "cpu" or "cuda:1", or "auto" for a GPU if one is available.
        **options: Additional arguments for `meta_train`, such as `init` and `callback`. Training settings,
            such as `iterations`, override those in `settings`.

    Returns:
        The run, whose learner has the weights of the best validation.
    """
    resolve_device(device)
    overrides = {key: options.pop(key) for key in get_signature_parameters(Training) if key in options}
    settings = merge_settings(settings or {}, overrides)
    loaded_dataset = None
    if isinstance(dataset, Dataset) or isinstance(data, Dataset):
        if dataset is not None and data is not None:
            raise InputError("A Dataset already contains its data, so give only one of `dataset` and `data`.")
        loaded_dataset, dataset, data = cast(Dataset, dataset or data), None, None
    elif not isinstance(dataset, str | None):
        raise InputError(
            f"`dataset` must be a name or a ppl_meta.Dataset; got a {type(dataset).__name__}. Pass a path as "
            "`data`, or convert it with dataset_from_features, dataset_from_arrays or dataset_from_torch."
        )
    init_path, framing = options.get("init"), None
    run_directory, user_code = None if out is None else RunDirectory(out), UserCode(trusted=True)
    definitions: NetworkDefinitions = {}
    if (
        resume
        and run_directory
        and (run_directory.has_run or (method is None and data is None and loaded_dataset is None))
    ):
        config = run_directory.read_config()
        for argument, requested, recorded in (
            ("method", method, config.method),
            ("data set", dataset, config.data.name),
        ):
            if requested not in (None, recorded):
                raise InputError(
                    f"Cannot resume {out} with the {argument} {requested!r}: it started with {recorded!r}."
                )
        method, dataset, data = config.method, config.data.name, data or config.data.path
        if dataset == IN_MEMORY_DATASET_NAME and loaded_dataset is None and data is None:
            raise InputError(
                f"The data of {out} were given in Python. Pass the same Dataset to train_method."
            )
        dataset = CUSTOM_DATASET_NAME if dataset == IN_MEMORY_DATASET_NAME else dataset
        base_settings, framing = config.learner | config.training, config.data.framing
        user_code = UserCode(trust_code, run_directory.path, allowed_references=_collect_strings(settings))
        # Without a checkpoint, the pretrained weights must be loaded from the hub again.
        if run_directory.has_file(LAST_CHECKPOINT_FILE):
            definitions = config.pretrained
    else:
        if run_directory:
            run_directory.require_no_run()
        if loaded_dataset is not None and loaded_dataset.name in REGISTRY["dataset"]:
            dataset = loaded_dataset.name
        has_data = data is not None or loaded_dataset is not None
        if method is None and dataset is None and has_data:
            method = CUSTOM_DATASET_METHOD
        if method is None or (dataset is None and not has_data):
            raise InputError(
                "Give a --method and a --dataset, or your own --data. `ppl-meta list` has the names."
            )
        if init_path is not None:
            framing = RunDirectory(init_path).read_config().data.framing
        if loaded_dataset is not None:
            is_feature_data = loaded_dataset.train.framing.features
        else:
            is_feature_data = (
                dataset in (None, CUSTOM_DATASET_NAME) and data is not None and is_feature_file(data, framing)
            )
        base_settings = get_method_settings(
            method, FEATURE_DATASET_NAME if is_feature_data else dataset or CUSTOM_DATASET_NAME, settings
        )

    @cache
    def get_dataset() -> Dataset:  # deferred, so that invalid settings fail first
        class_split = get_inherited_class_split(
            run_directory if resume and run_directory and run_directory.has_run else None, init_path
        )
        if loaded_dataset is not None:
            return loaded_dataset.keeping(class_split)
        if dataset not in (None, CUSTOM_DATASET_NAME) or data is None:
            return load_dataset(dataset, data)
        return load_dataset_from_files(resolve_existing_path(data), earlier=class_split, framing=framing)

    settings = insert_definitions(merge_settings(base_settings, settings), definitions)
    if path := settings.get("side_information"):
        # The path is absolute because evaluation may run in another working directory.
        settings["side_information"] = str(resolve_existing_path(str(path)).resolve())
        if PresetRequest("", settings).get_part_name("prior", "") == "side-information":
            size = max(vector.size for vector in read_side_information(path).values())
            settings = merge_settings({"prior": {"name": "side-information", "size": size}}, settings)
    if settings.get("classes") == ALL_CLASSES:
        create_learner_from_settings(settings | {"classes": 2}, user_code)  # validates before loading
        settings["classes"] = len(get_dataset().train.classes)
    learner, training = create_learner_from_settings(settings, user_code)
    return meta_train(
        learner, get_dataset(), out, resume=resume, device=device, method=method, **options, **training
    )


def pretrain(
    dataset: str | Dataset | None,
    out: str | PathLike[str] | None = None,
    settings: Mapping[str, Any] | None = None,
    **options: Any,
) -> Run:
    """Train an encoder as a standard classifier of the training classes, for another run's `init`.

    Args:
        dataset: A built-in name, a `Dataset`, or None for the files at `data`.
        out: The run directory. By default nothing is stored.
        settings: Overrides of the pretraining preset.
        **options: Additional arguments for `train_method`, such as `data` and `device`.

    Returns:
        The run, whose learner has the weights of the best few-shot validation.
    """
    return train_method(PRETRAIN_METHOD, dataset, out, settings, **options)


def _collect_strings(value: Any) -> set[str]:
    if isinstance(value, Mapping):
        return set().union(*map(_collect_strings, value.values()))
    return {value} if isinstance(value, str) else set()
