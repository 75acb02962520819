"""`Learner.adapt`: its inputs, invariances and side effects."""

import inspect
import re
import subprocess
import sys
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ppl_meta import Conv4, InputError
from ppl_meta.component.settings import get_signature_parameters
from ppl_meta.registry import REGISTRY, resolve_builtin
from ppl_meta.structures.episode import SupportImages
from tests.helpers import (
    TOY_IMAGE_SHAPE,
    assert_identical,
    build_float64_learner,
    clone_state,
    create_tiny_learner,
)
from tests.learners.helpers import EPISODE, LABELS, QUERY, SUPPORT, create_torch_conv4


@pytest.mark.parametrize(
    "encoder", [Conv4(width=6, dropout=0.3), create_torch_conv4(0.3)], ids=["conv4", "module"]
)
@pytest.mark.parametrize("policy", ["pooled", "support"])
def test_predictions_are_invariant_to_query_order_and_batching(policy, encoder):
    learner = build_float64_learner(encoder, normalisation=policy)
    posterior = learner.adapt(SUPPORT, LABELS)
    batched = posterior.predict(QUERY)
    torch.testing.assert_close(torch.cat([posterior.predict(image[None]) for image in QUERY]), batched)
    torch.testing.assert_close(posterior.predict(QUERY.flip(0)).flip(0), batched)
    batch = learner.adapt(EPISODE.support.images, [LABELS, LABELS]).predict(EPISODE.query)
    torch.testing.assert_close(batch[0], batched)
    assert not learner.transductive


@pytest.mark.parametrize("context", [nullcontext, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "encoder", [Conv4(width=6, dropout=0.3), create_torch_conv4(0.3)], ids=["conv4", "module"]
)
def test_adapt_has_no_side_effects_in_any_mode(context, training, encoder):
    learner = build_float64_learner(encoder)
    expected = learner.adapt(SUPPORT, LABELS).predict(QUERY)
    before, random_state = clone_state(learner.train(training)), torch.get_rng_state()
    with context():
        assert_identical(learner.adapt(SUPPORT.clone(), LABELS).predict(QUERY.clone()), expected)
    assert_identical(clone_state(learner), before)
    assert_identical(torch.get_rng_state(), random_state)
    assert all(module.training == training for module in learner.modules())
    assert all(weight.grad is None for weight in learner.parameters())


def test_string_labels_and_uint8_arrays_match_tensors():
    learner, pixels = create_tiny_learner(), (255 * SUPPORT).round().byte()
    expected = learner.adapt(pixels / 255, LABELS).predict(QUERY)
    posterior = learner.adapt(pixels.numpy()[::-1], ["ant", "ant", "bee", "bee", "cat", "cat"])
    assert posterior.classes == ("ant", "bee", "cat")
    torch.testing.assert_close(posterior.predict(QUERY.numpy()).flip(-1), expected)


@given(st.lists(st.integers(-1, 3), max_size=12), st.randoms(use_true_random=False))
def test_support_slots_index_the_images_of_each_class(extra, random):
    labels = [0, 1, 2, 3, *extra]
    random.shuffle(labels)
    slots = SupportImages.from_labels(torch.zeros(1, len(labels), 1, 1, 1), torch.tensor([labels]), 4).slots[
        0
    ]
    for label, row in enumerate(slots.tolist()):
        assert [index for index in row if index >= 0] == [
            i for i, image_label in enumerate(labels) if image_label == label
        ]


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [
        (SUPPORT, LABELS[:5], r"labels must have shape \[6\]"),
        (SUPPORT, [0] * 6, "at least 2 classes"),
        (SUPPORT, np.linspace(0, 1, 6), "integers or strings"),
        (SUPPORT[:, 0], LABELS, "must have shape"),
        (SUPPORT[:0], [], "no images"),
        (SUPPORT.expand(-1, 3, -1, -1), LABELS, "takes 1×16×16"),
        (SUPPORT * 255, LABELS, "Divide by 255"),
        (SUPPORT * torch.nan, LABELS, "NaN"),
        (SUPPORT.long(), LABELS, "uint8"),
        (["a.png"], [0], "no image preprocessing settings"),
        (EPISODE.support.images, [LABELS, [0, 0, 1, 1, 1, 1]], "Task 1 has no image of class 2"),
    ],
)
def test_adapt_raises_on_invalid_input(images, labels, message):
    with pytest.raises(InputError, match=message):
        create_tiny_learner().build(TOY_IMAGE_SHAPE).adapt(images, labels)


def test_import_and_training_preserve_global_settings():
    script = """
import sys, pyro, torch
def settings():
    return (pyro.settings.get(), torch.distributions.Distribution._validate_args, torch.is_grad_enabled(),
            torch.backends.cudnn.benchmark, torch.get_num_threads(), torch.get_rng_state().tolist(),
            list(pyro.get_param_store()))
before = settings()
import ppl_meta
ppl_meta.train_method("abpml", "glyphs", None, {"iterations": 1, "validation_episodes": 2}, device="cpu")
assert settings() == before
assert "arviz" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("name", sorted(REGISTRY["learner"].keys() - {"prototype", "empirical-bayes"}))
def test_learner_docstring_lists_every_argument(name):
    learner = resolve_builtin("learner", name)
    documented = re.findall(r"^    (\w+): ", inspect.getdoc(learner), re.MULTILINE)
    assert documented == list(get_signature_parameters(learner.__init__))
