"""Variational families for the class prototypes."""

from ppl_meta.guides.attention import AttentionGuide
from ppl_meta.guides.automatic import AutomaticGuide
from ppl_meta.guides.average import AverageGuide
from ppl_meta.guides.base import Guide, Refinement
from ppl_meta.guides.conjugate import ConjugateGuide
from ppl_meta.guides.flow import FlowGuide
from ppl_meta.guides.low_rank import LowRankGuide
from ppl_meta.guides.moment_matched import MomentMatchedGuide
from ppl_meta.guides.point_mass import PointMassGuide
from ppl_meta.guides.semi_amortized import SemiAmortizedGuide

__all__ = [
    "AttentionGuide",
    "AutomaticGuide",
    "AverageGuide",
    "ConjugateGuide",
    "FlowGuide",
    "Guide",
    "LowRankGuide",
    "MomentMatchedGuide",
    "PointMassGuide",
    "Refinement",
    "SemiAmortizedGuide",
]
