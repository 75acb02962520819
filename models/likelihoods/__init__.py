"""Likelihoods, which relate prototypes to the support set and classify queries."""

from ppl_meta.models.likelihoods.base import ImageModel, Likelihood, chosen, for_each_shot, observe_images
from ppl_meta.models.likelihoods.class_covariance import ClassCovariance
from ppl_meta.models.likelihoods.generative import Generative
from ppl_meta.models.likelihoods.mislabelled import Mislabelled
from ppl_meta.models.likelihoods.normal_gamma import NormalGamma
from ppl_meta.models.likelihoods.sampled import Sampled
from ppl_meta.models.likelihoods.semi_supervised import SemiSupervised
from ppl_meta.models.likelihoods.several_prototypes import SeveralPrototypes
from ppl_meta.models.likelihoods.student_t import StudentT
from ppl_meta.models.likelihoods.von_mises_fisher import VonMisesFisher

__all__ = [
    "ClassCovariance",
    "Generative",
    "ImageModel",
    "Likelihood",
    "Mislabelled",
    "NormalGamma",
    "Sampled",
    "SemiSupervised",
    "SeveralPrototypes",
    "StudentT",
    "VonMisesFisher",
    "chosen",
    "for_each_shot",
    "observe_images",
]
