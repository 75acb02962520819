"""The features of each family of transformers models."""

import pytest
import torch

import ppl_meta as pm
from tests.helpers import TINY_TRAINING_SETTINGS, create_toy_dataset
from tests.models.encoders.feature_checks import (
    PHOTO,
    assert_close_in_norm,
    extract_features,
    round_trip_format_1,
    sample_images,
)

TRANSFORMER_CONFIG = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
PATCH_CONFIG = {"image_size": 32, "patch_size": 4}
DUAL_ENCODER_CONFIG = {"vision_config": TRANSFORMER_CONFIG | PATCH_CONFIG, "text_config": TRANSFORMER_CONFIG}
FAMILIES = {
    "ViT": ("ViTForImageClassification", "ViT", TRANSFORMER_CONFIG | PATCH_CONFIG),
    "Beit": ("BeitForImageClassification", "Beit", TRANSFORMER_CONFIG | PATCH_CONFIG),
    "Swin": (
        "SwinForImageClassification",
        "ViT",
        PATCH_CONFIG | {"embed_dim": 8, "depths": [1], "num_heads": [2], "window_size": 2},
    ),
    "ConvNext": (
        "ConvNextForImageClassification",
        "ViT",
        {"hidden_sizes": [8], "depths": [1], "num_stages": 1},
    ),
    "ViTMAE": ("ViTMAEModel", "ViT", TRANSFORMER_CONFIG | PATCH_CONFIG),
    "CLIP": ("CLIPModel", "CLIP", DUAL_ENCODER_CONFIG | {"projection_dim": 12}),
    "Siglip": ("SiglipModel", "Siglip", DUAL_ENCODER_CONFIG),
}


def save_tiny_model(family, directory):
    """Save a tiny model of `family` under `directory`. Return its name, the model and its processor."""
    import transformers

    model_class, processor_prefix, config = FAMILIES[family]
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = getattr(transformers, model_class)(
            getattr(transformers, f"{family}Config")(**config)
        ).eval()
    size = {"height": 32, "width": 32}
    processor = getattr(transformers, f"{processor_prefix}ImageProcessor")(size=size, crop_size=size)
    for component in (network, processor):
        component.save_pretrained(directory / "model")
    return f"hf:{directory / 'model'}", network, processor


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_features_match_the_input_of_the_classification_head(family, tmp_path):
    model_name, network, processor = save_tiny_model(family, tmp_path)
    pixels = processor(PHOTO, return_tensors="pt")["pixel_values"]
    if family == "ViTMAE":
        network.config.mask_ratio = 0.0
        expected = network(pixels).last_hidden_state[:, 0]
    elif family in ("CLIP", "Siglip"):
        expected = network.get_image_features(pixels).pooler_output
    else:
        network.classifier = torch.nn.Identity()
        expected = network(pixels).logits
    assert_close_in_norm(extract_features(model_name, tmp_path), expected, 0.01)


@torch.no_grad()
def test_format_1_swin_posterior_keeps_its_features(tmp_path):
    name, network, _ = save_tiny_model("Swin", tmp_path)
    learner, images = pm.ProtoNet(pm.Pretrained(name)).build((3, 32, 32)), sample_images(32)
    learner.backbone.encoder.module.own_pooling.zero_()
    original, loaded = round_trip_format_1(learner, images, tmp_path / "posterior", {})
    assert_close_in_norm(
        loaded.learner.features(images), network.swin(2 * images - 1).last_hidden_state[:, 0], 1e-4
    )
    assert torch.equal(loaded.predict(images), original.predict(images))
    pm.save_posterior(loaded, tmp_path / "resaved")
    assert torch.equal(
        pm.load_posterior(tmp_path / "resaved", device="cpu").predict(images), original.predict(images)
    )


def test_attention_layer_supports_second_order_adaptation(tmp_path):
    """The fused attention kernels, which transformers selects by default, have no second derivative."""
    encoder = pm.Pretrained(save_tiny_model("ViT", tmp_path)[0], train="*.attention.*")
    assert encoder.module.network.config._attn_implementation == "sdpa"
    learner = pm.PrototypeLearner(encoder, inner=pm.InnerLoop(rate=0.001))
    settings = TINY_TRAINING_SETTINGS | {"ways": 2, "queries": 1, "tasks": 1, "validation_episodes": 2}
    assert (
        pm.meta_train(learner, create_toy_dataset(), iterations=1, **settings).history[0]["gradient_norm"] > 0
    )


def test_format_1_masked_autoencoder_posterior_warns_of_changed_features(tmp_path, caplog):
    learner = pm.ProtoNet(pm.Pretrained(save_tiny_model("ViTMAE", tmp_path)[0]))
    round_trip_format_1(learner, sample_images(32), tmp_path / "posterior", {})
    assert caplog.text.count("Adapt or train again") == 1
