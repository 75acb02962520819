"""Data sets, image decoding and episode sampling."""

from ppl_meta.data.custom import dataset_from_arrays, dataset_from_torch
from ppl_meta.data.dataset import Dataset, Split
from ppl_meta.data.features import dataset_from_features
from ppl_meta.data.loading import load_dataset
from ppl_meta.data.sampler import EpisodeSampler

__all__ = [
    "Dataset",
    "EpisodeSampler",
    "Split",
    "dataset_from_arrays",
    "dataset_from_features",
    "dataset_from_torch",
    "load_dataset",
]
