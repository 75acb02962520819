"""Sweeps on a frozen encoder. Each image is encoded once, and all variants share the embeddings."""

import hashlib
import itertools
import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, cast

import torch

from ppl_meta.acceleration.execution import Execution
from ppl_meta.data import Split
from ppl_meta.data.framing import Framing
from ppl_meta.diagnostics.marginal_likelihood import get_evidence_skip_reason
from ppl_meta.errors import DivergenceError, InputError
from ppl_meta.evaluation.features import create_episode_sampler
from ppl_meta.learners.base.encoding import EncodingLearner
from ppl_meta.learners.base.learner import Learner
from ppl_meta.learners.prototype import PrototypeLearner
from ppl_meta.models.embedding import DirectionEmbedding, GaussianEmbedding
from ppl_meta.models.whitening import WhitenedEmbedding
from ppl_meta.structures.episode import EpisodeShape
from ppl_meta.studies.code import HashedUserCode
from ppl_meta.studies.jobs import EvaluationSpec, ResultRecord, Settings
from ppl_meta.studies.runner import run_pending_jobs
from ppl_meta.studies.sweeps.plans import (
    DEFAULT_PARTS,
    DEFAULT_SWEEP_METHOD,
    TWO_COVARIANCE_PARTS,
    SweepPlan,
    get_spec_name,
)
from ppl_meta.studies.sweeps.scoring import (
    VariantJob,
    estimate_guide_gap,
    estimate_held_out_evidence,
    sample_trained_tasks,
)
from ppl_meta.training.config import Training
from ppl_meta.training.methods import create_learner_from_settings
from ppl_meta.training.preparation import prepare_dataset
from ppl_meta.training.run import Run
from ppl_meta.training.run_directory import RunDirectory
from ppl_meta.training.serialization.networks import (
    NetworkDefinitions,
    collect_definitions,
    restore_definitions,
)
from ppl_meta.training.specs import create_part, merge_settings, serialize_setting
from ppl_meta.utils.atomic_io import wrap_read_errors, write_atomically
from ppl_meta.utils.parameters import Weights, compute_checksum, get_weights, select_by_prefix

log = logging.getLogger("ppl_meta")

_MODEL_SETTING_KEYS = (
    "prior",
    "likelihood",
    "program",
    "embedding",
    "encoder",
    "mirror_average",
    "shift_average",
)
_KEYS_INHERITED_FROM_RUN = (*DEFAULT_PARTS, "program", "inner", "objective", "embedding")
_DEFAULT_HEAD_SETTINGS: Settings = DEFAULT_PARTS | {"inner": {"steps": 0}, "outer": {"support_elbo": 0.01}}
_DEFAULT_TRAINING_SETTINGS = {
    "iterations": 200,
    "learning_rate": 0.015,
    "most_shots": 5,
    "validation_episodes": 50,
}
_WHITENING_TRAINING_SETTINGS = {"iterations": 20, "learning_rate": 3e-3}  # initialized near its optimum
_MAX_QUERY_COUNT = 5
_FALLBACK_INNER_SETTINGS = {"steps": 3, "rate": 0.5}
_BATCH_NORM_IMAGE_COUNT = 256
EMBEDDING_SETTING_KEYS = (
    "encoder",
    "embedding",
    "image_size",
    "image_resize",
    "normalisation",
    "mirror_average",
    "shift_average",
    "method",
    "name",
)
"""The settings that change the embeddings, and therefore cannot be varied."""


@dataclass(eq=False)
class FrozenEncoderJob(VariantJob):
    """A job that trains only the head of a learner.

    Attributes:
        framing: The image preprocessing of the source run.
        backbone_weights: The state of the backbone. Empty for a pretrained encoder, which loads its own.
        embedding_weights: The state of the shared embedding.
        is_embedding_frozen: False only for the job that trains the shared embedding.
        network_definitions: The pretrained networks stored in the source run, as the hub may have changed.
    """

    framing: Framing | None = None
    backbone_weights: Weights = field(default_factory=dict)
    embedding_weights: Weights = field(default_factory=dict)
    is_embedding_frozen: bool = True
    network_definitions: NetworkDefinitions = field(default_factory=dict)

    def compute_cache_key(self) -> tuple[Any, ...]:
        return (
            *super().compute_cache_key(),
            compute_checksum(self.backbone_weights),
            compute_checksum(self.embedding_weights),
            self.is_embedding_frozen,
        )

    def create_learner(self) -> tuple[PrototypeLearner, Settings]:
        learner, settings = cast(tuple[PrototypeLearner, Settings], super().create_learner())
        training = Training.checked(settings)
        restore_definitions(learner, self.network_definitions)
        learner.framing = self.framing or learner.framing
        learner.build(
            prepare_dataset(learner, self.data.dataset, training).train.image_shape,
            training.seed,
            training.ways,
        )
        learner.backbone.load_state_dict(self.backbone_weights, strict=bool(self.backbone_weights))
        learner.backbone.requires_grad_(False).encoder.frozen = True
        learner.head.embedding.load_state_dict(self.embedding_weights, strict=False)
        if self.is_embedding_frozen:
            _freeze_embedding(learner.head.embedding)
        return learner, settings

    def compute_evidence_metrics(self, run: Run, spec: EvaluationSpec) -> ResultRecord:
        tasks = sample_trained_tasks(run, spec)
        if reason := get_evidence_skip_reason(tasks):
            return {"no_evidence": reason}
        return self._get_model_evidence(run, spec) | {"guide_gap": estimate_guide_gap(tasks)}

    def _get_model_evidence(self, run: Run, spec: EvaluationSpec) -> ResultRecord:
        """Return `estimate_held_out_evidence`, from a file that all variants of the same model share."""
        learner, _ = replace(self, is_embedding_frozen=False).create_learner()
        settings = serialize_setting(learner, HashedUserCode())
        backbone = cast(PrototypeLearner, run.learner).backbone
        cache_key = (
            {key: settings[key] for key in _MODEL_SETTING_KEYS},
            learner.standardise,
            self.settings["seed"],
            self.settings.get("side_information"),
            self.data.dataset.fingerprint,
            compute_checksum(get_weights(backbone) | get_weights(learner.head.embedding)),
            (spec.split, spec.ways, spec.shots),
        )
        digest = hashlib.sha256(repr(cache_key).encode()).hexdigest()[:16]
        path = self.runs_directory.with_name("evidence") / f"{digest}.json"
        if not path.exists():
            log.info("Fitting %s by evidence", self.label)
            _freeze_embedding(learner.head.embedding, keep_all_variances=True)
            names = [name for name, weight in learner.head.named_parameters() if weight.requires_grad]
            metrics = estimate_held_out_evidence(run, spec, get_weights(learner.head), names)
            path.parent.mkdir(exist_ok=True)
            with write_atomically(path) as temporary_path:
                temporary_path.write_text(json.dumps(metrics))
        with wrap_read_errors(path):
            return json.loads(path.read_text())


def _freeze_embedding(embedding: GaussianEmbedding, keep_all_variances: bool = False) -> None:
    """Freeze the weights of `embedding` that affect its means.

    Of the remaining variance weights, only the scalars stay trainable if there are any, unless
    `keep_all_variances`. They set the overall variance, which acts as the temperature.
    """
    weights = [weight for weight in embedding.parameters() if weight.requires_grad]
    with torch.enable_grad():
        total = embedding(torch.ones(1, 1, embedding.input_size)).loc.sum()
        gradients = torch.autograd.grad(total, weights, allow_unused=True) if total.requires_grad else None
    variance_weights = [
        weight for index, weight in enumerate(weights) if gradients is None or gradients[index] is None
    ]
    scalars = [] if keep_all_variances else [weight for weight in variance_weights if weight.numel() == 1]
    embedding.requires_grad_(False)
    for weight in scalars or variance_weights:
        weight.requires_grad_()


@torch.no_grad()
def _extract_backbone_weights(learner: Learner, split: Split) -> Weights:
    """Copy the backbone state of `learner`. Missing batch-norm statistics are estimated on `split`."""
    if not isinstance(learner, EncodingLearner):
        raise InputError(f"A {type(learner).__name__} has no single encoder to freeze. Use --end-to-end.")
    weights = learner.get_effective_weights(get_weights(learner))
    state = {name: select_by_prefix("backbone", weights)[name] for name in learner.backbone.state_dict()}
    if "running_moments" not in state:
        indices = torch.linspace(0, sum(split.counts) - 1, _BATCH_NORM_IMAGE_COUNT).long().unique()
        images = split.images(indices).to(learner.updates)[None]
        state["running_moments"] = learner.backbone(Execution(), weights, images, pool=True).batch_stats
    return {name: value.detach().cpu().clone() for name, value in state.items()}


class FrozenEncoderPlan(SweepPlan):
    """Trains only the head of each variant.

    The variants override the model of `run` if it is a `PrototypeLearner` that adapts no network weights
    and has no hyperprior. Otherwise they override `DEFAULT_PARTS`.
    """

    def init_base_settings(self, shared_settings: Settings) -> None:
        """Set the settings and weights that all variants start from, using `run` and `shared_settings`."""
        dataset, spec = self.data.dataset, self.evaluation_spec
        learner = self.run.learner if self.run else None
        self.embedding_settings = {
            key: value for key, value in shared_settings.items() if key in EMBEDDING_SETTING_KEYS
        }
        has_fixed_features = (
            dataset.train.framing.features or learner is None or learner.frozen_encoder is not None
        )
        min_class_size = min(dataset.train.counts + dataset.val.counts)
        self.base_settings: Settings = {
            **_DEFAULT_HEAD_SETTINGS,
            **_DEFAULT_TRAINING_SETTINGS,
            "ways": spec.ways,
            "shots": spec.shots,
            "embedding": {"name": "whitened"} if has_fixed_features else {"name": "direction", "length": 6.0},
            "queries": max(1, min(_MAX_QUERY_COUNT, min_class_size - spec.shots, min_class_size // 2)),
        }
        self.shared_job_fields: dict[str, Any] = {}
        if learner is None:
            return self._require_fixed_encoder()
        if conflicts := self.embedding_settings.keys() - {"embedding"}:
            raise InputError(
                f"The run determines the setting {min(conflicts)!r}. Omit the run or that setting, "
                "or use --end-to-end."
            )
        self.shared_job_fields = {
            "framing": learner.framing,
            "backbone_weights": _extract_backbone_weights(learner, dataset.train),
            "network_definitions": collect_definitions(learner),
        }
        self.base_settings |= {
            "encoder": serialize_setting(learner.settings["encoder"], self.code),
            "mirror_average": learner.mirror_average,
            "shift_average": learner.shift_average,
        }
        if (
            isinstance(learner, PrototypeLearner)
            and not learner.adapted_weight_names
            and not learner.hyperprior
        ):
            self.base_settings |= {
                key: serialize_setting(learner.settings[key], self.code) for key in _KEYS_INHERITED_FROM_RUN
            }
            if "embedding" not in shared_settings:
                self.shared_job_fields["embedding_weights"] = {
                    name: value.cpu().clone() for name, value in learner.head.embedding.state_dict().items()
                }

    def _require_fixed_encoder(self) -> None:
        """Raise `InputError` unless the data are features or the settings name a frozen encoder."""
        if conflicts := self.embedding_settings.keys() & {"method", "name"}:
            raise InputError(f"The setting {min(conflicts)!r} requires --end-to-end.")
        if not self.data.dataset.train.framing.features and (
            "encoder" not in self.embedding_settings
            or not create_part("encoder", self.embedding_settings["encoder"], self.code).frozen
        ):
            raise InputError(
                "There is no encoder to freeze. Pass a run, a pretrained --encoder such as "
                "timm:resnet18.a1_in1k, or features as --data; or train whole networks with --end-to-end."
            )

    def iter_fallback_settings(self, overrides: Settings) -> Iterator[Settings]:
        """Yield replacements for the parts and inner steps that `overrides` do not set, fewest first."""
        replacements = self._get_replacement_parts(self.base_settings, overrides)
        options: dict[str, list[Any]] = {}  # None keeps the base setting
        keeps_base_program = self.base_settings.get("program") and not overrides.keys() & DEFAULT_PARTS
        if not overrides.get("program") and not keeps_base_program:
            options = {
                "likelihood": [None, "generative"],
                "guide": [None, "conjugate", "attention", "automatic"],
            }
            for kind in overrides.keys() & {"prior", "likelihood"}:
                part = create_part(kind, merge_settings(self.base_settings, overrides)[kind], self.code)
                for partner_kind, name in part.partners.items():
                    current_name = get_spec_name((self.base_settings | replacements).get(partner_kind))
                    options[partner_kind] = [None if current_name == name else name]
        options = {kind: values for kind, values in options.items() if kind not in overrides}
        if "steps" not in overrides.get("inner", {}):
            options["inner"] = [
                None,
                {"steps": 0} if self.base_settings["inner"]["steps"] else _FALLBACK_INNER_SETTINGS,
            ]
        candidates = (
            {key: value for key, value in zip(options, values, strict=True) if value}
            for values in itertools.product(*options.values())
        )
        return (replacements | candidate for candidate in sorted(candidates, key=len))

    def create_job(self, overrides: Settings, seed: int) -> FrozenEncoderJob:
        base_settings = self.base_settings
        if overrides.get("program"):
            base_settings = base_settings | dict.fromkeys(DEFAULT_PARTS)
        elif base_settings.get("program") and overrides.keys() & DEFAULT_PARTS:
            base_settings = base_settings | DEFAULT_PARTS | {"program": None}
        settings = merge_settings(merge_settings(base_settings, overrides), {"inner": {"adapt": "none"}})
        settings = {"validate_every": settings["iterations"], **settings, "seed": seed, "augment": False}
        learner = cast(PrototypeLearner, create_learner_from_settings(settings, self.code)[0])
        has_fixed_scale = learner.has_novelty and not learner.is_two_covariance
        if has_fixed_scale and learner.head.embedding.rescales:
            settings.setdefault("standardise", True)  # inner steps would otherwise disable it
        return FrozenEncoderJob(
            DEFAULT_SWEEP_METHOD,
            self.data,
            settings,
            self.runs_directory,
            code=self.code,
            **self.shared_job_fields,
        )

    def train_shared_embedding(self, device: str) -> None:
        """Train one embedding on `device` for all variants, unless they share the embedding of `run`."""
        if "embedding_weights" in self.shared_job_fields:
            return
        overrides = _DEFAULT_HEAD_SETTINGS | {"program": None, "objective": None}
        embedding_spec = merge_settings(self.base_settings, self.embedding_settings)["embedding"]
        if isinstance(create_part("embedding", embedding_spec, self.code), WhitenedEmbedding):
            overrides |= TWO_COVARIANCE_PARTS | _WHITENING_TRAINING_SETTINGS
        job = replace(
            self.create_job(overrides | self.embedding_settings, 0),
            is_embedding_frozen=False,
            label="the shared embedding",
        )
        learner, _ = job.create_learner()
        if isinstance(learner.head.embedding, DirectionEmbedding):
            features = create_episode_sampler(
                learner.to(device), self.data.dataset.train, EpisodeShape(2, 1, 1)
            ).values
            job.embedding_weights = {"centre": features.mean(0).cpu()}
        if any(weight.requires_grad for weight in learner.head.embedding.parameters()):
            if failure := run_pending_jobs([job], [device]).get(job.output_directory):
                raise DivergenceError(f"Training the shared embedding failed. {failure}")
            self.shared_job_fields["embedding_weights"] = select_by_prefix(
                "head.embedding", RunDirectory(job.output_directory).read_best_checkpoint().weights
            )
