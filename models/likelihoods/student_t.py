"""A heavy-tailed likelihood that is robust to outliers."""

import math

import torch
from torch import nn

from ppl_meta.component.settings import PositiveFloat
from ppl_meta.models.distributions.diagonal_student_t import DiagonalStudentT
from ppl_meta.models.likelihoods.base import ImageModel, for_each_shot, observe_images
from ppl_meta.structures.gaussians import Prototypes, Support


class StudentT(ImageModel):
    """image mean ~ Student-t(df, prototype, image variance), which limits the influence of outliers.

    Args:
        df: The initial value of the learned degrees of freedom.
    """

    def __init__(self, df: PositiveFloat = 4.0) -> None:
        super().__init__()
        self.log_df = nn.Parameter(torch.tensor(math.log(df)))

    def observe(self, support: Support, prototypes: Prototypes) -> None:
        images = DiagonalStudentT(
            self.log_df.exp(), for_each_shot(prototypes.draws, support), support.images.var
        )
        observe_images("embeddings", images, support.images.loc, support)
