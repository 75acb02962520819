"""The public names. Import them from `ppl_meta`."""

from ppl_meta.calibration.conformal import ConformalPredictor, at_error_rate
from ppl_meta.data import (
    Dataset,
    Split,
    dataset_from_arrays,
    dataset_from_features,
    dataset_from_torch,
    load_dataset,
)
from ppl_meta.data.framing import Framing
from ppl_meta.demo import run_demo
from ppl_meta.errors import DivergenceError, IncompatibleError, InputError, PplMetaError
from ppl_meta.evaluation.episodes import Evaluation, evaluate
from ppl_meta.evaluation.file_prediction import adapt_to_files, predict_files, update_with_files
from ppl_meta.evaluation.file_suggestions import suggest_files
from ppl_meta.evaluation.onnx_export import export_onnx
from ppl_meta.evaluation.suggestions import suggest_labels
from ppl_meta.guides import (
    AttentionGuide,
    AutomaticGuide,
    AverageGuide,
    ConjugateGuide,
    FlowGuide,
    Guide,
    LowRankGuide,
    MomentMatchedGuide,
    PointMassGuide,
    Refinement,
    SemiAmortizedGuide,
)
from ppl_meta.inference import AbpmlObjective, Elbo, ImportanceWeighted, InnerLoop, Objective, OuterObjective
from ppl_meta.learners.base.learner import Learner
from ppl_meta.learners.base.posterior import Posterior
from ppl_meta.learners.baselines.baseline_plus_plus import BaselinePlusPlus
from ppl_meta.learners.baselines.bmaml import Bmaml
from ppl_meta.learners.baselines.dkt import Dkt
from ppl_meta.learners.baselines.imp import Imp
from ppl_meta.learners.baselines.matchingnet import MatchingNet
from ppl_meta.learners.baselines.meta_mixture import MetaMixture
from ppl_meta.learners.baselines.platipus import Platipus
from ppl_meta.learners.baselines.protonet import ProtoNet
from ppl_meta.learners.baselines.relationnet import RelationNet
from ppl_meta.learners.baselines.vampire import Abml, Vampire
from ppl_meta.learners.baselines.versa import AmortizedVi, Versa
from ppl_meta.learners.empirical_bayes import EmpiricalBayes
from ppl_meta.learners.imprinting import Imprinting
from ppl_meta.learners.maml import Maml
from ppl_meta.learners.maml_ensemble import MamlEnsemble
from ppl_meta.learners.mtl import Mtl
from ppl_meta.learners.prototype import PrototypeLearner
from ppl_meta.learners.regularizer import Regularizer
from ppl_meta.learners.sib import Sib
from ppl_meta.models.abpml import HarmonicGuide, PlugIn, SupportPrior
from ppl_meta.models.embedding import (
    DirectionEmbedding,
    GaussianEmbedding,
    IdentityEmbedding,
    ScaledEmbedding,
)
from ppl_meta.models.encoders import (
    Conv4,
    Conv5,
    Encoder,
    Features,
    Mlp,
    NarrowConv4,
    Pretrained,
    RelationEncoder,
    ResNet12,
    ResNet25,
    WideResNet,
)
from ppl_meta.models.hyperpriors import (
    FullyConnectedHyperprior,
    Hyperprior,
    LstmHyperprior,
    SummaryHyperprior,
)
from ppl_meta.models.likelihoods import (
    ClassCovariance,
    Generative,
    ImageModel,
    Likelihood,
    Mislabelled,
    NormalGamma,
    Sampled,
    SemiSupervised,
    SeveralPrototypes,
    StudentT,
    VonMisesFisher,
    chosen,
    for_each_shot,
    observe_images,
)
from ppl_meta.models.pair import PyroPair
from ppl_meta.models.priors import (
    DiagonalWishartPrior,
    GaussianPrior,
    HierarchicalPrior,
    HorseshoePrior,
    MixturePrior,
    Prior,
    SetNetworkPrior,
    SideInformationPrior,
    StandardNormalPrior,
    StudentTPrior,
    WishartPrior,
)
from ppl_meta.models.program import Program
from ppl_meta.models.sites import as_prior
from ppl_meta.models.two_covariance import TwoCovarianceGuide, TwoCovarianceLikelihood, TwoCovariancePrior
from ppl_meta.models.whitening import WhitenedEmbedding
from ppl_meta.registry import available
from ppl_meta.structures.episode import EpisodeShape
from ppl_meta.structures.gaussians import Gaussians, Prototypes, Support, Unlabelled
from ppl_meta.training.config import Training
from ppl_meta.training.entry_points import pretrain, train_method
from ppl_meta.training.meta_training import meta_train
from ppl_meta.training.run import Run, load_run
from ppl_meta.training.serialization.posterior_file import load_posterior, save_posterior

__all__ = [
    "Abml",
    "AbpmlObjective",
    "AmortizedVi",
    "AttentionGuide",
    "AutomaticGuide",
    "AverageGuide",
    "BaselinePlusPlus",
    "Bmaml",
    "ClassCovariance",
    "ConformalPredictor",
    "ConjugateGuide",
    "Conv4",
    "Conv5",
    "Dataset",
    "DiagonalWishartPrior",
    "DirectionEmbedding",
    "DivergenceError",
    "Dkt",
    "Elbo",
    "EmpiricalBayes",
    "Encoder",
    "EpisodeShape",
    "Evaluation",
    "Features",
    "FlowGuide",
    "Framing",
    "FullyConnectedHyperprior",
    "GaussianEmbedding",
    "GaussianPrior",
    "Gaussians",
    "Generative",
    "Guide",
    "HarmonicGuide",
    "HierarchicalPrior",
    "HorseshoePrior",
    "Hyperprior",
    "IdentityEmbedding",
    "ImageModel",
    "Imp",
    "ImportanceWeighted",
    "Imprinting",
    "IncompatibleError",
    "InnerLoop",
    "InputError",
    "Learner",
    "Likelihood",
    "LowRankGuide",
    "LstmHyperprior",
    "Maml",
    "MamlEnsemble",
    "MatchingNet",
    "MetaMixture",
    "Mislabelled",
    "MixturePrior",
    "Mlp",
    "MomentMatchedGuide",
    "Mtl",
    "NarrowConv4",
    "NormalGamma",
    "Objective",
    "OuterObjective",
    "Platipus",
    "PlugIn",
    "PointMassGuide",
    "Posterior",
    "PplMetaError",
    "Pretrained",
    "Prior",
    "Program",
    "ProtoNet",
    "PrototypeLearner",
    "Prototypes",
    "PyroPair",
    "Refinement",
    "Regularizer",
    "RelationEncoder",
    "RelationNet",
    "ResNet12",
    "ResNet25",
    "Run",
    "Sampled",
    "ScaledEmbedding",
    "SemiAmortizedGuide",
    "SemiSupervised",
    "SetNetworkPrior",
    "SeveralPrototypes",
    "Sib",
    "SideInformationPrior",
    "Split",
    "StandardNormalPrior",
    "StudentT",
    "StudentTPrior",
    "SummaryHyperprior",
    "Support",
    "SupportPrior",
    "Training",
    "TwoCovarianceGuide",
    "TwoCovarianceLikelihood",
    "TwoCovariancePrior",
    "Unlabelled",
    "Vampire",
    "Versa",
    "VonMisesFisher",
    "WhitenedEmbedding",
    "WideResNet",
    "WishartPrior",
    "adapt_to_files",
    "as_prior",
    "at_error_rate",
    "available",
    "chosen",
    "dataset_from_arrays",
    "dataset_from_features",
    "dataset_from_torch",
    "evaluate",
    "export_onnx",
    "for_each_shot",
    "load_dataset",
    "load_posterior",
    "load_run",
    "meta_train",
    "observe_images",
    "predict_files",
    "pretrain",
    "run_demo",
    "save_posterior",
    "suggest_files",
    "suggest_labels",
    "train_method",
    "update_with_files",
]
