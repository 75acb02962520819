"""Export of a posterior to ArviZ's data structure."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import numpy as np
import torch
import xarray as xr
from pydantic import Field
from torch import Tensor

import ppl_meta
from ppl_meta.component.settings import SampleCount, validate_setting
from ppl_meta.diagnostics import nuts
from ppl_meta.diagnostics.arviz_calls import break_ties
from ppl_meta.diagnostics.flat_sites import get_input_order
from ppl_meta.diagnostics.frozen_tasks import FrozenTasks, Latents, has_prototypes
from ppl_meta.diagnostics.loo import (
    DEFAULT_DRAW_COUNT,
    DEFAULT_FOLD_COUNT,
    compute_loo_scores,
    get_psis_skip_reason,
)
from ppl_meta.diagnostics.scales import LOG_SCALES_SITE, SCALE_NAMES
from ppl_meta.errors import IncompatibleError, InputError
from ppl_meta.learners.base.posterior import Posterior
from ppl_meta.utils.random import derive_keys, sample_uniform

Variables = dict[str, tuple[tuple[str, ...], Tensor]]
Groups = dict[str, Variables]
Sampler = Literal["guide", "nuts"]

_QUERY_DIMS: tuple[str, ...] = ("task", "query", "class")
_IMAGE_DIMS: tuple[str, ...] = ("task", "image")
_LOO_LABELS, _LOO_EMBEDDINGS, _REMAINDER = "loo_labels", "loo_embeddings", "remainder"
_REMAINDER_TOLERANCE = 1e-5  # nats


def _create_xarray_dataset(variables: Variables, coords: Mapping[str, Any], chains: int | None) -> xr.Dataset:
    """Convert `variables`. Unless `chains` is None, their first axis holds that many chains in sequence."""

    def convert_variable(name: str, dims: tuple[str, ...], values: Tensor) -> tuple[tuple[str, ...], Any]:
        keeps_dtype = not values.is_floating_point() or (chains and name in (_LOO_LABELS, _LOO_EMBEDDINGS))
        values = values if keeps_dtype else values.float()  # float32 would undo `break_ties`
        if chains is None:
            return dims, values.numpy()
        return ("chain", "draw", *dims), values.unflatten(0, (chains, -1)).numpy()

    data = xr.Dataset(
        {name.replace("/", "_"): convert_variable(name, *variable) for name, variable in variables.items()}
    )
    data.attrs = {"inference_library": "ppl-meta", "inference_library_version": ppl_meta.__version__}
    return data.assign_coords(
        {dim: coords.get(str(dim), np.arange(size)) for dim, size in data.sizes.items()}
    )


class _SiteLayout:
    """Names the axes of sites, and restores the support images to their input order."""

    def __init__(self, tasks: FrozenTasks, slots: Tensor) -> None:
        self.support, self.image_order = tasks.support, get_input_order(slots)
        self.event_names = {LOG_SCALES_SITE: ("scale",)} if tasks.learner.is_two_covariance else {}

    def convert_image_values(
        self, values: Tensor, task_axis: int, name: str = "image"
    ) -> tuple[tuple[str, ...], Tensor]:
        """Reorder `values` [..., task, class × shot, *event] to input order. Tasks are at `task_axis`."""
        rows = torch.arange(len(self.image_order))[:, None]
        ordered = values[:, rows, self.image_order] if task_axis else values[rows, self.image_order]
        return ("task", "image", *self._get_event_dim_names(name, values.shape[task_axis + 2 :])), ordered

    def convert_latents(self, latents: Latents) -> Variables:
        variables: Variables = {}
        for name, values in latents.items():
            values = values.expand(-1, self.support.tasks, *values.shape[2:])
            event_dims, size = self._get_event_dim_names(name, values.shape[3:]), values.shape[2]
            if size == self.support.labels.shape[1] != self.support.ways:
                variables[name] = self.convert_image_values(values, 1, name)
            else:
                plate_dims = (
                    () if size == 1 else ("class",) if size == self.support.ways else (f"{name}_plate",)
                )
                variables[name] = ("task", *plate_dims, *event_dims), values.squeeze(2)
        return variables

    def _get_event_dim_names(self, name: str, shape: torch.Size) -> tuple[str, ...]:
        if shape and name in self.event_names:
            return self.event_names[name]
        if shape == self.support.loc.shape[-1:]:
            return ("latent",)
        return tuple(f"{name}_dim_{index}" for index in range(len(shape)))


def _sample_labels(log_probs: Tensor, keys: Tensor) -> Tensor:
    """Sample labels [draw, task, image] from `log_probs` [draw, task, image, class] by the inverse CDF."""
    thresholds = sample_uniform(keys, (len(log_probs), log_probs.shape[2], 1)).transpose(0, 1)
    return (log_probs.exp().cumsum(-1)[..., :-1] < thresholds).sum(-1)


def _encode_query_labels(posterior: Posterior, labels: Any, shape: torch.Size) -> Tensor:
    label_array = np.asarray(labels.cpu() if isinstance(labels, Tensor) else labels)
    if label_array.size != shape.numel():
        raise InputError(f"There are {shape.numel()} query images but {label_array.size} labels.")
    class_indices = {name: index for index, name in enumerate(posterior.classes)}
    if unknown := [label for label in label_array.ravel().tolist() if label not in class_indices]:
        raise InputError(f"The query label {unknown[0]!r} is not among the support set's classes.")
    return torch.tensor([class_indices[label] for label in label_array.ravel().tolist()]).view(shape)


def _add_remainder(terms: Variables, total: Tensor) -> Variables:
    """Return `terms`, with one more if their sum is not `total` [draw, task], as power-scaling needs."""
    remainder = total - sum(values[..., None].flatten(2).sum(-1) for _, values in terms.values())
    is_negligible = remainder.abs().max() < _REMAINDER_TOLERANCE
    return terms if is_negligible else terms | {_REMAINDER: (("task",), remainder)}


def _build_prototype_groups(
    posterior: Posterior, tasks: FrozenTasks, latents: Latents
) -> tuple[Groups, Groups]:
    """Return the ArviZ groups that have a draw axis for the posterior draws `latents`, and the others."""
    slots = tasks.learner.get_inference_state(posterior.state).support_features.slots
    support, layout, draws = tasks.support, _SiteLayout(tasks, slots), len(latents[tasks.main_latent])
    observed = tasks.observed_site
    name, data = observed["name"], observed["value"]
    if data.numel():
        replicated = tasks.replicates(latents)
    else:  # a factor cannot be sampled, so replicate the labels
        name, data = "labels", support.labels
        replicated = _sample_labels(tasks.classify_by_draw(support.images, latents), tasks.keys)
    # `az.loo_pit` needs one log-likelihood per observed value.
    pointwise = layout.convert_image_values(tasks.pointwise_log_likelihood(latents, by_dimension=True), 1)
    terms = tasks.split_log_joint(latents)
    sampled: Groups = {
        "posterior": layout.convert_latents(latents | tasks.shared_latents(draws)),
        "prior": layout.convert_latents(tasks.prior_latents(draws)),
        "posterior_predictive": {name: layout.convert_image_values(replicated, 1)},
        "log_likelihood": _add_remainder({observed["name"]: pointwise}, terms.log_likelihood),
        "log_prior": _add_remainder(layout.convert_latents(terms.log_prior_by_latent), terms.log_prior),
    }
    constants = {
        "image_class": support.labels,
        "image_mean": support.images.loc,
        "image_variance": support.images.var,
    }
    fixed: Groups = {
        "observed_data": {name: layout.convert_image_values(data, 0)},
        "constant_data": {key: layout.convert_image_values(values, 0) for key, values in constants.items()},
    }
    return sampled, fixed


def _build_loo_variables(posterior: Posterior, folds: int, draws: int) -> tuple[Variables, Variables]:
    """Return the refitted log predictive densities for `log_likelihood`, and their `observed_data`.

    They are the same for all `draws`, so that `az.loo` returns them unchanged.
    """
    scores = compute_loo_scores(posterior, folds)
    densities, observed = {_LOO_LABELS: scores.label_log_probs}, {_LOO_LABELS: (_IMAGE_DIMS, scores.labels)}
    if scores.embeddings is not None and scores.embedding_log_densities is not None:
        densities[_LOO_EMBEDDINGS] = scores.embedding_log_densities
        observed[_LOO_EMBEDDINGS] = (*_IMAGE_DIMS, "latent"), scores.embeddings
    return {
        name: (_IMAGE_DIMS, torch.from_numpy(break_ties(values.expand(draws, -1, -1).numpy())))
        for name, values in densities.items()
    }, observed


def _build_prediction_variables(log_probs: Tensor, conditional_log_probs: Tensor, keys: Tensor) -> Variables:
    """Return `predictions` from the `log_probs` of `predict` and each draw's `conditional_log_probs`."""
    marginal = log_probs.expand_as(conditional_log_probs)
    return {
        "probabilities": (_QUERY_DIMS, marginal.exp()),
        "labels": (_QUERY_DIMS[:2], _sample_labels(marginal, derive_keys(keys, "queries"))),
        "conditional_probabilities": (_QUERY_DIMS, conditional_log_probs.exp()),
    }


def _sample_posterior(
    tasks: FrozenTasks, sampler: Sampler, chains: int, warm_up: int, draws: int
) -> tuple[Latents, Variables]:
    """Return the latents [chain × draw, task, n, *event] from `sampler`, and its `sample_stats`."""
    if sampler == "guide":
        return tasks.latents(draws), {}
    if reason := nuts.get_sampling_skip_reason(tasks):
        raise IncompatibleError(f"sampler='nuts' does not apply to this model. {reason}")
    latents, statistics = nuts.sample_nuts(tasks, chains, warm_up, draws, progress=True)
    return latents, {name: ((), values.flatten()) for name, values in statistics.items()}


def _tile_draws(values: Tensor, draws: int) -> Tensor:
    return values.cpu()[torch.arange(draws) % len(values)]


def to_arviz(
    posterior: Posterior,
    query_images: Any = None,
    query_labels: Any = None,
    draws: int | None = None,
    *,
    sampler: Sampler = "guide",
    chains: int = nuts.DEFAULT_CHAIN_COUNT,
    warm_up: int = nuts.DEFAULT_WARM_UP,
    folds: int | None = DEFAULT_FOLD_COUNT,
) -> xr.DataTree:
    """Return draws of a posterior as an xarray DataTree, which is ArviZ's data structure.

    Labels in the data are indices along the `class` coordinate, which holds the class names. Pass
    `var_name="loo_labels"` to `az.loo` and `az.compare`, or "loo_embeddings" for equal embeddings.

    Args:
        posterior: The output of `adapt`.
        query_images: Optional images to export predictions for.
        query_labels: Optional true labels of `query_images`.
        draws: The number of draws per chain. Defaults to 1,000 for the guide, and 300 for NUTS.
        sampler: "guide" gives one chain of independent draws. "nuts" samples the model's posterior given the
            embeddings, and adds `sample_stats`.
        chains: The number of NUTS chains.
        warm_up: The number of discarded NUTS iterations per chain.
        folds: The maximum number of refits per task for leave-one-out, or None to omit it. A task with more
            images is split into this many folds.
    """
    learner, sampler = posterior.learner, validate_setting("sampler", Sampler, sampler)
    if draws is None:
        draws = DEFAULT_DRAW_COUNT if sampler == "guide" else nuts.DEFAULT_NUTS_DRAW_COUNT
    draws, warm_up = (
        validate_setting("draws", SampleCount, draws),
        validate_setting("warm_up", SampleCount, warm_up),
    )
    chains = validate_setting("chains", Annotated[int, Field(ge=1, le=64)], chains)
    folds = validate_setting("folds", Annotated[int, Field(ge=2)] | None, folds)
    chains = 1 if sampler == "guide" else chains
    tasks = FrozenTasks.of(posterior) if has_prototypes(learner) or sampler == "nuts" else None
    queries = None if query_images is None else posterior.batched(query_images)
    if queries is None and (tasks is None or getattr(learner, "hyperprior", None)):
        raise InputError("This learner's draws are made as it predicts. Give query images to export them.")
    true_labels = None
    if queries is not None and query_labels is not None:
        true_labels = _encode_query_labels(posterior, query_labels, queries.shape[:2])

    sampled: Groups = {"posterior": {}, "log_likelihood": {}}
    fixed: Groups = {"observed_data": {}}
    notes, draw_count = {}, chains * draws
    if tasks is not None:
        latents, sample_stats = _sample_posterior(tasks, sampler, chains, warm_up, draws)
        sampled, fixed = _build_prototype_groups(posterior, tasks, latents)
        sampled["sample_stats"] = sample_stats
        if sampler == "guide":
            notes["posterior", "note"] = "The draws are independent, so R-hat and ESS do not apply."
        if reason := get_psis_skip_reason(tasks):
            notes["log_likelihood", "note"] = f"PSIS-LOO does not apply to this model's likelihood. {reason}"
    if folds is not None:
        try:
            densities, observed = _build_loo_variables(posterior, folds, draw_count)
            sampled["log_likelihood"] |= densities
            fixed["observed_data"] |= observed
        except InputError as error:
            notes["log_likelihood", "loo_note"] = f"There is no {_LOO_LABELS}. {error}"
    if queries is not None:
        prediction = posterior.explain(query_images)
        log_probs = posterior.log_predict(query_images).view_as(prediction.log_probs).cpu()
        if tasks is None:  # the only draws are ensemble members or hyperprior samples
            conditional = (log_probs[None] if prediction.draws is None else prediction.draws).cpu()
            draw_count, keys = len(conditional), torch.arange(len(queries))
        else:
            conditional = tasks.classify_by_draw(tasks.embed(posterior, queries), latents, tempered=True)
            conditional, keys = posterior.predictor.apply_temperature(conditional), tasks.keys
        sampled["predictions"] = _build_prediction_variables(log_probs, conditional, keys)
        for name, values in (("rate", prediction.rates), ("vote", prediction.votes)):
            if values is not None:
                sampled["posterior"][name] = ("task", "step"), _tile_draws(values, draw_count)
        fixed["predictions_constant_data"] = {"prediction": (_QUERY_DIMS, log_probs.exp())}
        if true_labels is not None:
            fixed["predictions_constant_data"]["true_labels"] = _QUERY_DIMS[:2], true_labels
    if (weights := learner.class_weights(posterior.state)) is not None:
        sampled["posterior"]["class_weights"] = ("task", "class", "feature"), _tile_draws(weights, draw_count)

    coords: dict[str, Any] = {"class": list(posterior.classes), "scale": list(SCALE_NAMES)}
    if "rate" in sampled["posterior"]:
        coords["step"] = 1 + np.arange(sampled["posterior"]["rate"][1].shape[-1])
    groups = {
        name: _create_xarray_dataset(group, coords, chains if name in sampled else None)
        for name, group in (sampled | fixed).items()
        if group
    }
    if "log_likelihood" in groups:  # `az.loo` reads the number of chains from the posterior
        groups.setdefault("posterior", xr.Dataset(coords={"chain": [0]}))
    for (group, key), text in notes.items():
        groups.setdefault(group, xr.Dataset()).attrs[key] = text
    return xr.DataTree.from_dict(groups)


to_datatree = to_arviz
