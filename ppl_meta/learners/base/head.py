"""The embedding and the Pyro program on top of the encoder, as pure functions of weights and features."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ppl_meta.calibration.outputs import Prediction
from ppl_meta.errors import InputError
from ppl_meta.inference.autoguide import (
    SHARED_PREFIX,
    bind_autoguide_state,
    bind_fitted_autoguide,
    bind_initial_autoguide,
)
from ppl_meta.inference.inspection import ExampleSizes, create_example_inputs, infer_model_structure
from ppl_meta.inference.modules import ModuleCopies, ModuleMessenger
from ppl_meta.inference.objectives import Objective
from ppl_meta.inference.outer_objective import OuterObjective
from ppl_meta.inference.params import (
    LocalParamMessenger,
    init_local_param_stores,
    perturb_parameter,
    use_local_pyro_settings,
)
from ppl_meta.inference.predictive import (
    MarginalizedPredictive,
    PosteriorPredictive,
    cache_predictive,
    create_predictive,
)
from ppl_meta.inference.strategies import (
    find_conjugate_structure,
    replace_inexact_conjugate_guide,
    select_predictive_strategy,
)
from ppl_meta.inference.traces import estimate_elbo_terms
from ppl_meta.models.embedding import GaussianEmbedding
from ppl_meta.models.program import Program
from ppl_meta.models.sites import FullPlateMessenger
from ppl_meta.models.standardization import standardize_embeddings
from ppl_meta.structures.gaussians import Gaussians, Support, Unlabelled
from ppl_meta.utils.parameters import (
    Weights,
    call_with_parameters,
    get_weights,
    select_by_prefix,
    swap_parameters,
)
from ppl_meta.utils.random import fork_seeded_rng
from ppl_meta.utils.trees import map_tensors

LOCAL_PREFIX = "local"
STANDARDIZATION_PREFIX = "standardisation"
_PRIOR_PREFIX, _SHARED_PARAM_PREFIX = "program.prior.", f"params.{SHARED_PREFIX}/"


class SupportFeatures(NamedTuple):
    """Encoded support sets. `slots`, `unlabelled` and `side` are as in `SupportImages`."""

    features: Tensor
    slots: Tensor
    unadapted: Gaussians | None = None
    unlabelled: Tensor | None = None
    side: Tensor | None = None


class PreparedFeatures(NamedTuple):
    """`SupportFeatures` with a cached predictive, so that query cost is independent of the support size."""

    features: Tensor
    slots: Tensor
    unadapted: Gaussians | None
    unlabelled: Tensor | None
    side: Tensor | None
    predictive: PosteriorPredictive


class Head(nn.Module):
    """An embedding and a Pyro program, with their inner and outer objectives.

    The methods' `weights` are this module's, plus the per-task offsets of local parameters under
    `LOCAL_PREFIX`.
    """

    def __init__(
        self, embedding: GaussianEmbedding, program: Program, objective: Objective, outer: OuterObjective
    ) -> None:
        super().__init__()
        self.embedding, self.program, self.objective, self.outer = embedding, program, objective, outer
        self.params, self.pyro_modules = nn.ParameterDict(), ModuleCopies()
        self.local_param_names: list[str] = []
        self._local_shapes: dict[tuple[torch.Size, int], dict[str, torch.Size]] = {}

    def build(self, feature_count: int) -> None:
        """Create the weights for `feature_count` features, and find the local and shared `pyro.param`s."""
        self.embedding.build(feature_count)
        latent_size, like = self.embedding.latent, self.embedding.bias.detach()
        self.program.build(latent_size)
        init_local_param_stores(self.program)
        with self._enter_dry_run_context(LocalParamMessenger(None, {}, disturbed=True)):
            infer_model_structure(self.program, latent_size, like)
            replace_inexact_conjugate_guide(self.program, latent_size, like)
            select_predictive_strategy(self.program, latent_size, like)
            find_conjugate_structure(self.program, latent_size, like)
        task_count, task_dim = 2, self.program.structure.task_dim
        for name, (initial_value, event_dim) in self._find_params(torch.Size([task_count, 3, 2])).items():
            axis = task_dim - (event_dim or 0)
            if (
                event_dim is not None
                and initial_value.dim() >= -axis
                and initial_value.shape[axis] == task_count
            ):
                self.local_param_names.append(name)
            else:
                self.params[name] = nn.Parameter(initial_value.detach().clone())

    @contextmanager
    def _enter_dry_run_context(self, params: LocalParamMessenger) -> Iterator[None]:
        """Run the program under `params` and a fixed seed, for inspection."""
        weights = get_weights(self)
        if params.is_perturbed:
            weights |= {name: perturb_parameter(name, value) for name, value in self.named_parameters()}
        like = self.embedding.bias.detach()
        with (
            fork_seeded_rng(0, like.device),
            use_local_pyro_settings(),
            FullPlateMessenger(),
            params,
            swap_parameters(self, weights, False),
            ModuleMessenger(self, self.pyro_modules, like),
        ):
            yield

    def _find_params(
        self, slots_shape: torch.Size, unlabelled_count: int = 1
    ) -> dict[str, tuple[Tensor, int | None]]:
        """Return the initial value and `event_dim` of each `pyro.param`, by name."""
        program, params = self.program, LocalParamMessenger(None, {})
        sizes = ExampleSizes(slots_shape[0], slots_shape[1], slots_shape[2], unlabelled_count)
        support, keys = create_example_inputs(
            program, sizes, self.embedding.latent, self.embedding.bias.detach()
        )
        with self._enter_dry_run_context(params):
            estimate_elbo_terms(bind_initial_autoguide(program, support, keys), support, keys, 1, False)
        return params.discovered_params

    def create_zero_offsets(
        self, slots_shape: torch.Size, like: Tensor, unlabelled_count: int = 1
    ) -> Weights:
        """Return the local parameters' initial offsets, for `slots_shape` `[task, class, shot]`."""
        key, task_dim = (slots_shape, unlabelled_count), self.program.structure.task_dim
        if self.local_param_names and key not in self._local_shapes:
            self._local_shapes[key] = {
                name: initial_value.shape[task_dim - (event_dim or 0) :]
                for name, (initial_value, event_dim) in self._find_params(*key).items()
            }
        return {
            f"{LOCAL_PREFIX}.{name}": like.new_zeros(self._local_shapes[key][name])
            for name in self.local_param_names
        }

    @contextmanager
    def enter_program_context(self, weights: Weights, training: bool) -> Iterator[None]:
        """Substitute `weights` for the program's parameters and `pyro.param`s.

        Compute every site's log-probability inside the context, or it uses stale weights.
        """
        module_weights = {
            name: value for name, value in weights.items() if not name.startswith(LOCAL_PREFIX + ".")
        }
        with (
            use_local_pyro_settings(),
            FullPlateMessenger(),
            LocalParamMessenger(select_by_prefix("params", weights), select_by_prefix(LOCAL_PREFIX, weights)),
            swap_parameters(self, module_weights, training),
            ModuleMessenger(self, self.pyro_modules),
        ):
            yield

    def embed_unstandardized(self, weights: Weights, features: Tensor) -> Gaussians:
        """Embed `features` `[task, image, feature]` as Gaussians, without standardization."""
        return call_with_parameters(
            self.embedding, select_by_prefix("embedding", weights), False, lambda: self.embedding(features)
        )

    def embed_features(self, weights: Weights, features: Tensor) -> Gaussians:
        """Embed `features` `[task, image, feature]` as Gaussians, standardized if `weights` specify it."""
        images = self.embed_unstandardized(weights, features)
        standardization = select_by_prefix(STANDARDIZATION_PREFIX, weights)
        return standardize_embeddings(images, standardization) if standardization else images

    def embed_support(self, weights: Weights, encoded: SupportFeatures) -> Support:
        """Embed the `encoded` support sets and group them by class, as the program's input."""
        images = self.embed_features(weights, encoded.features)
        support = Support.gather(images, encoded.slots)._replace(
            side=self.validate_side_information(encoded.side)
        )
        if self.program.structure.reads_unlabelled:
            slots = (
                encoded.slots.new_full((support.tasks, 1), -1)
                if encoded.unlabelled is None
                else encoded.unlabelled
            )
            unlabelled_class = Support.gather(images, slots[:, None])
            support = support._replace(
                unlabelled=Unlabelled(*(values[:, 0] for values in unlabelled_class[:3]))
            )
        if encoded.unadapted is None:
            return support
        return support._replace(unadapted=Support.gather(encoded.unadapted, encoded.slots))

    def validate_side_information(self, side: Tensor | None) -> Tensor | None:
        """Return `side` if the program reads it, or else None. Raise `InputError` if its size is wrong."""
        expected_size, actual_size = self.program.side_size, 0 if side is None else side.shape[-1]
        if expected_size and actual_size != expected_size:
            raise InputError(
                f"This model reads {expected_size} numbers of side information for each class, and was given "
                f"{actual_size or 'none'}. Pass side= to adapt, or give the data set side information."
            )
        return side if expected_size else None

    def compute_query_loss(
        self, weights: Weights, encoded: SupportFeatures, features: Tensor, labels: Tensor, keys: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the mean outer loss of the query `features` and `labels`, and the log-probabilities."""
        support, queries = self.embed_support(weights, encoded), self.embed_features(weights, features)
        tempering, outer = get_tempering(weights), self.outer
        # Only the support ELBO trains shared latents, and the prior if the embeddings are standardized.
        elbo_only_prefixes = (
            (_SHARED_PARAM_PREFIX, *[_PRIOR_PREFIX] * (tempering is not None)) if outer.support_elbo else ()
        )
        query_weights = weights | {
            name: value.detach() for name, value in weights.items() if name.startswith(elbo_only_prefixes)
        }
        with self.enter_program_context(query_weights, training=True):
            program = bind_fitted_autoguide(self.program, support, keys)
            predictive = create_predictive(program, support, keys, outer.particles)
            loss, log_probs = outer.query_term(predictive, queries, labels, tempering)
        if outer.support_elbo:
            # The fit maximizes this term, so its gradient through the fit vanishes at convergence.
            program = bind_autoguide_state(program, map_tensors(Tensor.detach, program.autoguide_state))
            with self.enter_program_context(weights, training=True):
                loss = loss + outer.support_term(program, support, keys)
        return loss.mean(), log_probs

    def predict_queries(
        self, weights: Weights, support: Support, features: Tensor, keys: Tensor, draws: int, detailed: bool
    ) -> Prediction:
        """Classify query `features` using `draws` samples, with draws and novelty if `detailed`."""
        images = self.embed_features(weights, features)
        with self.enter_program_context(weights, training=False):
            predictive = create_predictive(self.program, support, keys, draws)
            return _classify_queries(weights, images, predictive, novelty=detailed, per_draw=detailed)

    def prepare_features(
        self, weights: Weights, encoded: SupportFeatures, keys: Tensor, draws: int
    ) -> PreparedFeatures:
        """Run the guide on the `encoded` support sets, and cache its predictive distribution."""
        support = self.embed_support(weights, encoded)
        examples = self.embed_features(weights, encoded.features[:, :2])
        with self.enter_program_context(weights, training=False):
            return PreparedFeatures(*encoded, cache_predictive(self.program, support, keys, draws, examples))

    def predict_from_prepared(
        self, weights: Weights, predictive: PosteriorPredictive, features: Tensor, novelty: bool
    ) -> Prediction:
        """Classify query `features` with the cached `predictive`, adding novelty if `novelty` is set."""
        images = self.embed_features(weights, features)
        with self.enter_program_context(weights, training=False):
            return _classify_queries(weights, images, predictive, novelty, False)


def _classify_queries(
    weights: Weights, images: Gaussians, predictive: PosteriorPredictive, novelty: bool, per_draw: bool
) -> Prediction:
    if isinstance(predictive, MarginalizedPredictive):  # computes the novelty in the same pass
        log_probs, log_odds = predictive.task_predictive.classify_features(images.loc)
        return Prediction(log_probs, novelty=log_odds if novelty else None)
    log_probs, draws, tempering = predictive.compute_log_probs(images), None, get_tempering(weights)
    if tempering is not None:
        log_probs = (tempering * log_probs).log_softmax(-1)
    logit_scale = 1.0 if tempering is None else tempering
    if per_draw and (logits := predictive.compute_logits(images)).dim() == 4:
        draws = (logit_scale * logits).log_softmax(-1)
    return Prediction(log_probs, draws, predictive.compute_novelty(images, logit_scale) if novelty else None)


def get_tempering(weights: Weights) -> Tensor | None:
    """Return the factor on the model's log-densities in predictions, if a head's `weights` have one."""
    return weights.get(f"{STANDARDIZATION_PREFIX}.tempering")
