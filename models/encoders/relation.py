"""RelationNet's encoder, whose feature map is large enough for further convolutions."""

from torch import Tensor, nn

from ppl_meta.component.settings import LayerWidth
from ppl_meta.models.encoders.conv4 import PIXEL_MEAN, PIXEL_STD
from ppl_meta.models.encoders.module import ModuleEncoder, PixelNormalization
from ppl_meta.structures.episode import ImageShape


class RelationEncoder(ModuleEncoder):
    """RelationNet's four convolutional blocks. Only the first two pool, and they are unpadded.

    Args:
        width: The number of filters in each block.
    """

    def __init__(self, width: LayerWidth = 64) -> None:
        super().__init__(nn.Identity())
        self.width = width

    def build(self, shape: ImageShape) -> tuple[int, Tensor]:
        self.module = nn.Sequential(
            PixelNormalization(PIXEL_MEAN[: shape.channels], PIXEL_STD[: shape.channels])
        )
        for index, in_channels in enumerate([shape.channels, *[self.width] * 3]):
            convolution = nn.Conv2d(in_channels, self.width, 3, padding=int(index >= 2))
            nn.init.kaiming_normal_(convolution.weight, mode="fan_out")
            pooling = nn.MaxPool2d(2) if index < 2 else nn.Identity()
            self.module.extend([convolution, nn.BatchNorm2d(self.width), pooling, nn.ReLU()])
        return super().build(shape)
