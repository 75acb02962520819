"""Feature extraction from the vision models of Hugging Face's transformers."""

from typing import Any

import torch
from torch import Tensor, nn

from ppl_meta.models.encoders.module import PixelNormalization


class TransformersFeatureExtractor(nn.Module):
    """Maps images to the input of the model's classification head, or to a CLIP-like image embedding.

    Args:
        normalization: The pixel normalization of the model's image processor.
        network: The model, as `AutoModel` returns it.
    """

    own_pooling: Tensor
    """1 for the model's own pooling, or 0 for the first token, with which format 1 runs were trained."""

    def __init__(self, normalization: PixelNormalization, network: Any) -> None:
        super().__init__()
        self.standardise, self.network = normalization, network
        self.register_buffer("own_pooling", torch.ones(()))
        names = [name for name, _ in network.named_parameters()]
        self.has_class_token = any(name.endswith("cls_token") for name in names)
        # Classification heads skip a dense pooler, and most checkpoints leave it randomly initialized.
        self.has_dense_pooler = "pooler.dense.weight" in names
        self.is_masked_autoencoder = network.config.model_type == "vit_mae"
        if self.is_masked_autoencoder:
            network.config.mask_ratio = 0.0

    def forward(self, images: Tensor) -> Tensor:
        pixels, options = self.standardise(images), {}
        if hasattr(self.network, "get_image_features"):
            embedding = self.network.get_image_features(pixel_values=pixels)
            return embedding if isinstance(embedding, Tensor) else embedding.pooler_output
        if self.is_masked_autoencoder:  # without `noise` it shuffles the patches randomly
            patch_count = self.network.embeddings.patch_embeddings.num_patches
            options["noise"] = torch.arange(patch_count, device=images.device).expand(len(images), -1)
        output = self.network(pixels, **options)
        hidden, pooled = output.last_hidden_state, output.get("pooler_output")
        first_token = hidden[:, 0] if hidden.dim() == 3 else hidden.mean((2, 3))
        if pooled is None or self.has_dense_pooler:
            pooled = first_token if self.has_class_token or hidden.dim() == 4 else hidden.mean(1)
        pooled = pooled.flatten(1)
        return (
            pooled.where(self.own_pooling > 0, first_token) if pooled.shape == first_token.shape else pooled
        )
