"""Networks from images to features."""

from ppl_meta.models.encoders.base import Encoder, EncoderContext
from ppl_meta.models.encoders.conv4 import Conv4, Conv5, NarrowConv4
from ppl_meta.models.encoders.module import ModuleEncoder, convert_to_encoder
from ppl_meta.models.encoders.pretrained import Pretrained
from ppl_meta.models.encoders.relation import RelationEncoder
from ppl_meta.models.encoders.residual import ResNet12, ResNet25, WideResNet
from ppl_meta.models.encoders.vectors import Features, Mlp

__all__ = [
    "Conv4",
    "Conv5",
    "Encoder",
    "EncoderContext",
    "Features",
    "Mlp",
    "ModuleEncoder",
    "NarrowConv4",
    "Pretrained",
    "RelationEncoder",
    "ResNet12",
    "ResNet25",
    "WideResNet",
    "convert_to_encoder",
]
