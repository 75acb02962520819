"""The baselines' presets match their authors' code."""

import pytest
import torch
import torch.nn.functional as F

from ppl_meta.models.encoders import EncoderContext
from ppl_meta.structures.episode import ImageShape
from ppl_meta.studies import Row, with_control
from ppl_meta.training.methods import create_learner_from_settings, get_method_settings
from ppl_meta.training.specs import merge_settings
from ppl_meta.utils.parameters import call_with_parameters, get_weights
from tests.helpers import create_generator
from tests.learners.helpers import resolve_settings


def test_with_control_adds_one_published_protonet_row_per_column():
    rows = [Row(label, "abpml", name, shots=5) for label in "ab" for name in ("mini-imagenet", "fc100")]
    rows += [Row("ProtoNet", "protonet", "cub")]
    added = [(row.method, row.dataset, row.shots, row.published) for row in with_control(rows)[5:]]
    assert added == [("protonet", "mini-imagenet", 5, "64.24 ± 0.72"), ("protonet", "fc100", 5, "")]


@pytest.mark.parametrize("has_fixed_stats", [False, True])
def test_versa_applies_dropout_before_pooling(has_fixed_stats, monkeypatch):
    settings = merge_settings(get_method_settings("versa", "glyphs"), {"encoder": {"width": 3}})
    encoder, rng = create_learner_from_settings(settings)[0].backbone.encoder, create_generator(0)
    stats = encoder.build(ImageShape(1, 16, 16))[1].double() + 0.3
    weights = {
        name: value.double() + torch.rand(value.shape, generator=rng) / 4
        for name, value in get_weights(encoder).items()
    }
    images, masks = torch.rand(4, 1, 16, 16, generator=rng).double(), []

    def record_dropout(context, maps, rate):
        masks.append((torch.rand(maps.shape, generator=rng) >= rate) / (1 - rate))
        return maps * masks[-1]

    monkeypatch.setattr(EncoderContext, "apply_dropout", record_dropout)
    context = EncoderContext(1, stats if has_fixed_stats else None, keys=torch.zeros(1, 4))
    batched = {name: value[None] for name, value in weights.items()}
    actual = call_with_parameters(encoder, batched, True, lambda: encoder(images[None], context))
    maps = (images - weights["pixel_mean"]) / weights["pixel_std"]
    for index, mask in enumerate(masks):
        filters, bias, gain, shift = (
            weights[f"blocks.{index}.{name}"] for name in ("filters", "bias", "gain", "shift")
        )
        maps = F.conv2d(maps, filters, bias, padding=1)
        mean, var = (
            stats[0, :, :3] if has_fixed_stats else torch.var_mean(maps, (0, 2, 3), correction=0)[::-1]
        )
        torch.testing.assert_close(context.layer_stats[index][0], torch.stack([mean, var]))
        maps = F.max_pool2d(F.batch_norm(maps, mean.detach(), var.detach(), gain, shift).relu() * mask, 2)
    torch.testing.assert_close(actual[0], maps.flatten(1))
    assert [mask.shape[-1] for mask in masks] == [16, 8, 4, 2]


@pytest.mark.parametrize("method", ["versa", "amortized-vi", "vampire", "abml", "platipus", "imp"])
def test_mini_imagenet_is_not_augmented_where_published_code_does_not(method):
    settings = resolve_settings(method, "mini-imagenet", {})
    assert (settings["augment"], settings["image_size"], settings["image_resize"]) == (False, 84, 84)
    assert resolve_settings(method, "cub", {})["augment"]


def test_only_vampire_has_scale_decay():
    assert resolve_settings("vampire", "mini-imagenet", {})["scale_decay"] == 1e-3
    assert not any(resolve_settings("vampire", data, {})["scale_decay"] for data in ("omniglot", "own"))
    assert [resolve_settings(name, "omniglot", {})["kl_weight"] for name in ("abml", "platipus")] == [
        1e-3,
        0.1,
    ]
    assert create_learner_from_settings(get_method_settings("abml", "mini-imagenet"))[0].scale_decay == 0
