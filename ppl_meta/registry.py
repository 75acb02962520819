"""The registry of built-in methods, components and data sets. Entries are imported on first use."""

from pkgutil import resolve_name
from typing import Any

from ppl_meta.errors import create_unknown_name_error

REGISTRY: dict[str, dict[str, str]] = {
    "method": {
        "abpml": "learners.presets.abpml:get_abpml_settings",
        "bayes-prototypes": "learners.presets.prototypes:get_bayes_prototypes_settings",
        "joint-prototypes": "learners.presets.prototypes:get_joint_prototypes_settings",
        "maml": "learners.presets.maml:get_maml_settings",
        "maml-ensemble": "learners.presets.maml:get_maml_ensemble_settings",
        "mtl": "learners.presets.transfer:get_mtl_settings",
        "sib": "learners.presets.transfer:get_sib_settings",
        "e3bm-maml": "learners.presets.e3bm:get_e3bm_maml_settings",
        "e3bm-mtl": "learners.presets.e3bm:get_e3bm_mtl_settings",
        "e3bm-sib": "learners.presets.e3bm:get_e3bm_sib_settings",
        "e3bm-abpml": "learners.presets.e3bm:get_e3bm_abpml_settings",
        "e3bm-imprinting": "learners.presets.e3bm:get_e3bm_imprinting_settings",
        "matchingnet": "learners.presets.baselines:get_matchingnet_settings",
        "protonet": "learners.presets.baselines:get_protonet_settings",
        "relationnet": "learners.presets.baselines:get_relationnet_settings",
        "baseline-plus-plus": "learners.presets.baselines:get_baseline_plus_plus_settings",
        "imp": "learners.presets.baselines:get_imp_settings",
        "first-order-maml": "learners.presets.maml:get_first_order_maml_settings",
        "bmaml": "learners.presets.baselines:get_bmaml_settings",
        "platipus": "learners.presets.baselines:get_platipus_settings",
        "abml": "learners.presets.baselines:get_abml_settings",
        "vampire": "learners.presets.baselines:get_vampire_settings",
        "versa": "learners.presets.baselines:get_versa_settings",
        "amortized-vi": "learners.presets.baselines:get_amortized_vi_settings",
        "meta-mixture": "learners.presets.maml:get_meta_mixture_settings",
        "dkt": "learners.presets.baselines:get_dkt_settings",
    },
    "prior": {
        "support": "models.abpml:SupportPrior",
        "standard-normal": "models.priors:StandardNormalPrior",
        "gaussian": "models.priors:GaussianPrior",
        "set-network": "models.priors:SetNetworkPrior",
        "hierarchical": "models.priors:HierarchicalPrior",
        "student-t": "models.priors:StudentTPrior",
        "mixture": "models.priors:MixturePrior",
        "horseshoe": "models.priors:HorseshoePrior",
        "side-information": "models.priors:SideInformationPrior",
        "wishart": "models.priors:WishartPrior",
        "diagonal-wishart": "models.priors:DiagonalWishartPrior",
        "two-covariance": "models.two_covariance:TwoCovariancePrior",
    },
    "guide": {
        "harmonic": "models.abpml:HarmonicGuide",
        "average": "guides:AverageGuide",
        "conjugate": "guides:ConjugateGuide",
        "moment-matched": "guides:MomentMatchedGuide",
        "automatic": "guides:AutomaticGuide",
        "attention": "guides:AttentionGuide",
        "low-rank": "guides:LowRankGuide",
        "flow": "guides:FlowGuide",
        "point-mass": "guides:PointMassGuide",
        "semi-amortized": "guides:SemiAmortizedGuide",
        "two-covariance": "models.two_covariance:TwoCovarianceGuide",
    },
    "likelihood": {
        "plug-in": "models.abpml:PlugIn",
        "sampled": "models.likelihoods:Sampled",
        "generative": "models.likelihoods:Generative",
        "class-covariance": "models.likelihoods:ClassCovariance",
        "normal-gamma": "models.likelihoods:NormalGamma",
        "student-t": "models.likelihoods:StudentT",
        "mislabelled": "models.likelihoods:Mislabelled",
        "von-mises-fisher": "models.likelihoods:VonMisesFisher",
        "several-prototypes": "models.likelihoods:SeveralPrototypes",
        "semi-supervised": "models.likelihoods:SemiSupervised",
        "two-covariance": "models.two_covariance:TwoCovarianceLikelihood",
    },
    "hyperprior": {
        "lstm": "models.hyperpriors:LstmHyperprior",
        "fc": "models.hyperpriors:FullyConnectedHyperprior",
        "summary": "models.hyperpriors:SummaryHyperprior",
    },
    "encoder": {
        "conv4": "models.encoders:Conv4",
        "4conv": "models.encoders:NarrowConv4",
        "conv5": "models.encoders:Conv5",
        "relation": "models.encoders:RelationEncoder",
        "resnet12": "models.encoders:ResNet12",
        "resnet25": "models.encoders:ResNet25",
        "wrn-28-10": "models.encoders:WideResNet",
        "features": "models.encoders:Features",
        "mlp": "models.encoders:Mlp",
        "pretrained": "models.encoders:Pretrained",
    },
    "dataset": {
        "glyphs": "data.glyphs:load_glyphs",
        "omniglot": "data.benchmarks:load_omniglot",
        "mini-imagenet": "data.benchmarks:mini_imagenet",
        "tiered-imagenet": "data.benchmarks:tiered_imagenet",
        "fc100": "data.benchmarks:fc100",
        "cifar-fs": "data.benchmarks:cifar_fs",
        "cub": "data.benchmarks:cub",
        "stanford-dogs": "data.benchmarks:stanford_dogs",
        "stanford-dogs-dn4": "data.benchmarks:stanford_dogs_dn4",
    },
    "objective": {
        "abpml": "inference:AbpmlObjective",
        "elbo": "inference:Elbo",
        "importance-weighted": "inference:ImportanceWeighted",
    },
    "learner": {
        "prototype": "learners.prototype:PrototypeLearner",
        "empirical-bayes": "learners.empirical_bayes:EmpiricalBayes",
        "maml": "learners.maml:Maml",
        "maml-ensemble": "learners.maml_ensemble:MamlEnsemble",
        "mtl": "learners.mtl:Mtl",
        "sib": "learners.sib:Sib",
        "imprinting": "learners.imprinting:Imprinting",
        "pretraining": "learners.pretraining:Pretraining",
        "matchingnet": "learners.baselines.matchingnet:MatchingNet",
        "protonet": "learners.baselines.protonet:ProtoNet",
        "relationnet": "learners.baselines.relationnet:RelationNet",
        "baseline-plus-plus": "learners.baselines.baseline_plus_plus:BaselinePlusPlus",
        "imp": "learners.baselines.imp:Imp",
        "bmaml": "learners.baselines.bmaml:Bmaml",
        "platipus": "learners.baselines.platipus:Platipus",
        "abml": "learners.baselines.vampire:Abml",
        "vampire": "learners.baselines.vampire:Vampire",
        "versa": "learners.baselines.versa:Versa",
        "amortized-vi": "learners.baselines.versa:AmortizedVi",
        "meta-mixture": "learners.baselines.meta_mixture:MetaMixture",
        "dkt": "learners.baselines.dkt:Dkt",
    },
    "embedding": {
        "gaussian": "models.embedding:GaussianEmbedding",
        "direction": "models.embedding:DirectionEmbedding",
        "identity": "models.embedding:IdentityEmbedding",
        "scaled": "models.embedding:ScaledEmbedding",
        "whitened": "models.whitening:WhitenedEmbedding",
    },
    "inner": {"svi": "inference:InnerLoop"},
    "outer": {"query": "inference:OuterObjective"},
    "regulariser": {"regulariser": "learners.regularizer:Regularizer"},
    "program": {"pair": "models.pair:PyroPair"},
}
"""The import path of each built-in, relative to `ppl_meta`, by kind and then by name."""

_PUBLIC_KINDS = ("method", "prior", "guide", "likelihood", "hyperprior", "encoder", "dataset", "objective")


def resolve_builtin(kind: str, name: str) -> Any:
    """Import and return the built-in that is registered as `name`.

    Args:
        kind: A key of `REGISTRY`, such as "prior".
        name: The registered name, such as "student-t".

    Raises:
        InputError: If `name` is not registered under `kind`.
    """
    if name not in REGISTRY[kind]:
        raise create_unknown_name_error(kind, name, REGISTRY[kind])
    return resolve_name("ppl_meta." + REGISTRY[kind][name])


def available() -> dict[str, list[str]]:
    """Return the names of the built-ins of each kind, under plural keys such as "priors"."""
    return {f"{kind}s": list(REGISTRY[kind]) for kind in _PUBLIC_KINDS}
