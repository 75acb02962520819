"""Every public name of release 0.1.0 still imports."""

from importlib import import_module

import pytest

RELEASED = {
    "ppl_meta": """
        Abml AbpmlObjective AmortizedVi AttentionGuide AverageGuide BaselinePlusPlus Bmaml ClassCovariance
        ConjugateGuide Conv4 Conv5 Dataset DiagonalWishartPrior DirectionEmbedding DivergenceError Dkt Elbo
        EmpiricalBayes Encoder EpisodeShape Evaluation FlowGuide Framing FullyConnectedHyperprior
        GaussianEmbedding GaussianPrior Gaussians Generative Guide HarmonicGuide HierarchicalPrior
        Hyperprior Imp ImportanceWeighted IncompatibleError InnerLoop InputError Learner Likelihood
        LowRankGuide LstmHyperprior Maml MamlEnsemble MatchingNet MetaMixture MixturePrior Mtl NarrowConv4
        Objective OuterObjective Platipus PlugIn PointMassGuide Posterior PplMetaError Pretrained Prior
        Program ProtoNet PrototypeLearner Prototypes PyroPair Refinement RelationEncoder RelationNet
        ResNet12 ResNet25 Run Sampled SemiAmortizedGuide SetNetworkPrior Sib Split StandardNormalPrior
        StudentTPrior Support SupportPrior Training Vampire Versa WideResNet WishartPrior adapt_to_files
        available dataset_from_arrays dataset_from_torch evaluate load_dataset load_posterior load_run
        meta_train predict_files pretrain run_demo save_posterior train_method diagnostics guides models
        testing
    """,
    "ppl_meta.diagnostics": """
        Diagnosis Finding FrozenTasks Recalibration amortization_gap calibration_check collect_predictions
        compare conformal_check contraction diagnose format_comparison importance_check inner_objective
        load_recalibration nuts_check plot_contraction plot_episode plot_inner_objective plot_nuts
        plot_pareto_k plot_prototypes plot_ranks plot_reliability plot_risk_coverage plot_schedule
        plot_schedule_history plot_training plot_uncertainty psis_loo refit_loo risk_coverage
        simulation_based_calibration stranger_check to_arviz to_datatree uncertainty_split
    """,
    "ppl_meta.testing": """
        PartContract check_part
    """,
}


@pytest.mark.parametrize("module", RELEASED)
def test_the_released_names_import(module):
    assert [name for name in RELEASED[module].split() if not hasattr(import_module(module), name)] == []
