"""The standard few-shot benchmarks. Their class lists and attributions are in `splits/`."""

import re
from dataclasses import replace
from pathlib import Path

import torch

from ppl_meta.data.augmentation import CropFlipJitter
from ppl_meta.data.cache import RemoteFile
from ppl_meta.data.dataset import Dataset, Split
from ppl_meta.data.framing import Framing
from ppl_meta.data.standard_split import Benchmark
from ppl_meta.data.store import SplitData

# The protocol of Chen et al. 2019: resize to 1.15 times the size, then crop the centre.
_NATURAL_IMAGE_FRAMING, _CIFAR_FRAMING = Framing(3, 84, 96), Framing(3, 32, 36)
_GOOGLE_DRIVE_URL = "https://drive.usercontent.google.com/download?export=download&confirm=t&id="
_OMNIGLOT_BASE_URL = "https://raw.githubusercontent.com/brendenlake/omniglot/master/python/"


def _get_basename(path: str) -> str:
    return path.rpartition("/")[2]


def _parse_wordnet_id(path: str) -> str:
    match = re.match(r"n\d{8}", _get_basename(path))
    return match[0] if match else ""


def _parse_omniglot_class(path: str) -> str:
    return "/".join(path.split("/")[-2:])


mini_imagenet = Benchmark(
    "mini-imagenet",
    _NATURAL_IMAGE_FRAMING,
    CropFlipJitter(),
    (
        RemoteFile(
            "mini-imagenet.tar.gz",
            _GOOGLE_DRIVE_URL + "16V_ZlkW4SsnNDtnGmaBRq2OoPmUOc5mY",
            "md5:b38f1eb4251fb9459ecc8e7febf9b2eb",
        ),
    ),
    _parse_wordnet_id,
    ("mini-imagenet-cache", "category-split", "json", "hdf5"),
    max_images_per_class=600,
)
tiered_imagenet = Benchmark(
    "tiered-imagenet",
    _NATURAL_IMAGE_FRAMING,
    CropFlipJitter(),
    (
        RemoteFile(
            "tiered-imagenet.tar",
            _GOOGLE_DRIVE_URL + "1g1aIDy2Ar_MViF2gDXFYDBTR-HYecV07",
            "md5:e07e811b9f29362d159a9edd0d838c62",
        ),
    ),
    _parse_wordnet_id,
    ("tiered-png", "tiered-npz"),
)
fc100 = Benchmark(
    "fc100",
    _CIFAR_FRAMING,
    CropFlipJitter(),
    (
        RemoteFile(
            "cifar-100-python.tar.gz",
            "https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz",
            "md5:eb9058c3a382ffc7106e4002c42a8d85",
        ),
    ),
    _get_basename,
    ("cifar", "fc100", "pickles"),
    max_images_per_class=600,
)
cifar_fs = replace(fc100, name="cifar-fs", layouts=("cifar", "cifar-fs", "pickles"))
cub = Benchmark(
    "cub",
    _NATURAL_IMAGE_FRAMING,
    CropFlipJitter(),
    (
        RemoteFile(
            "CUB_200_2011.tgz",
            "https://data.caltech.edu/records/65de6-vp158/files/CUB_200_2011.tgz",
            "sha256:0c685df5597a8b24909f6a7c9db6d11e008733779a671760afef78feb49bf081",
        ),
    ),
    _get_basename,
    ("json", "hdf5"),
    suffixes=(".jpg", ".jpeg"),
    max_images_per_class=60,
)
stanford_dogs = Benchmark(
    "stanford-dogs",
    _NATURAL_IMAGE_FRAMING,
    CropFlipJitter(),
    (
        RemoteFile(
            "stanford-dogs.tar",
            "http://vision.stanford.edu/aditya86/ImageNetDogs/images.tar",
            "sha256:a443fc2f9a851aa1a7b8e4fa4af94b8459fce2c9f5a2f4dd4669cf9673a4ec58",
        ),
    ),
    _parse_wordnet_id,
    max_images_per_class=252,
)
stanford_dogs_dn4 = replace(stanford_dogs, name="stanford-dogs-dn4")
_unrotated_omniglot = Benchmark(
    "omniglot",
    Framing(1, 28, 32),
    None,
    (
        RemoteFile(
            "images_background.zip",
            _OMNIGLOT_BASE_URL + "images_background.zip",
            "sha256:ad41ab679c8b5d90b271ef46be6987cc81211774a695c29dcc5367b2b26ee640",
        ),
        RemoteFile(
            "images_evaluation.zip",
            _OMNIGLOT_BASE_URL + "images_evaluation.zip",
            "sha256:1f61a8f3366785b057fc117d9228e78a16e3d976c8953b2a10fcc74cf0609cee",
        ),
    ),
    _parse_omniglot_class,
    ("hdf5",),
    max_images_per_class=20,
)


def _add_rotated_classes(split: Split) -> Split:
    """Return `split` with a class for each of the four 90-degree rotations of each class."""

    def load_rotated_images(framing: Framing) -> SplitData:
        images, aspect_ratios, fingerprint, _ = split.reframed(framing).pixels
        rotated = torch.cat([images.rot90(rotation, (2, 3)) for rotation in range(4)])
        return SplitData(rotated, aspect_ratios.repeat(4), fingerprint)

    classes = tuple(f"{name}/rot{90 * rotation:03}" for rotation in range(4) for name in split.classes)
    return replace(split, classes=classes, counts=split.counts * 4, load=load_rotated_images)


def load_omniglot(path: Path | None) -> Dataset:
    """Load Omniglot from `path`, or download it. Each rotation is a class (Vinyals et al. 2016)."""
    dataset = _unrotated_omniglot(path)
    train, val, test = map(_add_rotated_classes, (dataset.train, dataset.val, dataset.test))
    return replace(dataset, train=train, val=val, test=test)
