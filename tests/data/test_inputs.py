"""`adapt` and `predict` preprocess every form of image as the command line does."""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torchvision.transforms import v2

import ppl_meta as pm
from tests.helpers import TOY_IMAGE_SHAPE, assert_identical, create_tiny_learner, write_class_directories


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [
        (v2.Normalize([0.485], [0.229])(torch.linspace(0, 1, 512).view(2, 1, 16, 16)), "ab", "normalisation"),
        (torch.linspace(-1, 1, 512).view(2, 1, 16, 16), "ab", "from -1 to 1"),
        (torch.zeros(2, 1, 1, 384), "ab", "not an image"),
        (torch.zeros(2, 384, 1, 1), "ab", "cannot take vectors of 384 features"),
        (torch.zeros(2, 16, 3, 16), "ab", "order of the axes"),
        (torch.zeros(2, 1, 16, 16), ["a", float("nan")], "label is missing"),
    ],
)
def test_adapt_rejects_invalid_images_and_labels(images, labels, message):
    with pytest.raises(pm.InputError, match=message):
        create_tiny_learner().adapt(images, list(labels))


INPUT_FORMS = {
    "paths": list,
    "names": lambda paths: pd.Series(map(str, paths)),
    "an iterator": iter,
    "opened": lambda paths: [Image.open(path) for path in paths],
    "loaded": lambda paths: [Image.open(path).convert("RGBA") for path in paths],
    "arrays": lambda paths: [np.asarray(Image.open(path)) for path in paths],
    "channels last": lambda paths: np.stack(INPUT_FORMS["arrays"](paths)),
    "floats": lambda paths: INPUT_FORMS["channels last"](paths) / 255,
    "channels first": lambda paths: torch.from_numpy(INPUT_FORMS["channels last"](paths)).movedim(-1, 1),
}


@pytest.fixture(scope="module")
def learner():
    learner = create_tiny_learner(inner=pm.InnerLoop(steps=0))
    learner.framing = pm.Framing(1, 16, 18)
    return learner


@pytest.fixture(scope="module")
def class_directories(tmp_path_factory):
    return write_class_directories(tmp_path_factory.mktemp("forms"), ["a", "b", "c"], each=2, size=24)


@pytest.mark.parametrize("form", INPUT_FORMS)
def test_input_form_matches_predict_files(form, learner, class_directories):
    paths = sorted(class_directories.glob("*/*.png"))
    rows = pm.predict_files(pm.adapt_to_files(learner, class_directories), class_directories)
    posterior = learner.adapt(INPUT_FORMS[form](paths), [path.parent.name for path in paths])
    expected = torch.tensor([[*row["probabilities"].values()] for row in rows])
    assert_identical(posterior.predict(INPUT_FORMS[form](paths)), expected)
    assert expected.std(0).min() > 0


def test_single_image_matches_predict_files(learner, class_directories, tmp_path):
    posterior, path, exif = (
        pm.adapt_to_files(learner, class_directories),
        tmp_path / "photo.jpg",
        Image.Exif(),
    )
    exif[274] = 6
    Image.open(class_directories / "a" / "0.png").resize((640, 400)).save(path, exif=exif)
    (row,) = pm.predict_files(posterior, path)
    for image in (path, str(path), Image.open(path)):
        assert posterior.predict(image).tolist() == [[*row["probabilities"].values()]]
    pixels = np.asarray(Image.open(class_directories / "a" / "0.png"))
    assert_identical(posterior.predict(pixels), posterior.predict(class_directories / "a" / "0.png"))
    assert posterior.predict(np.stack([pixels[..., 0]] * 5)).shape == (5, 3)


def test_learner_without_framing_accepts_channels_last():
    learner, images = create_tiny_learner(), torch.linspace(0, 1, 512).view(2, *TOY_IMAGE_SHAPE).square()
    channels_last = images.movedim(1, -1).numpy()
    assert_identical(
        learner.adapt(channels_last, [0, 1]).predict(channels_last),
        learner.adapt(images, [0, 1]).predict(images),
    )


def test_predict_rejects_invalid_inputs(learner, class_directories):
    posterior = pm.adapt_to_files(learner, class_directories)
    for inputs, message in [
        (
            [class_directories / "a" / "0.png", "absent.png", "gone.png"],
            r"(?s)2 images.*absent\.png.*gone\.png",
        ),
        (class_directories, "is a directory"),
        ([None], "Image 0 must be a path"),
        ([], "no images"),
        (np.zeros((3, 24, 24), np.uint8), "one colour image or three greyscale"),
        (np.full((2, 24, 24, 3), 200.0), "floats from 0 to 1"),
    ]:
        with pytest.raises(pm.InputError, match=message):
            posterior.predict(inputs)
