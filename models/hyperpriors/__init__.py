"""Networks that predict each inner step's learning rate and ensemble weight (E³BM, Liu et al. 2020)."""

from ppl_meta.models.hyperpriors.base import Hyperprior
from ppl_meta.models.hyperpriors.fully_connected import FullyConnectedHyperprior
from ppl_meta.models.hyperpriors.lstm import LstmHyperprior
from ppl_meta.models.hyperpriors.summary import SummaryHyperprior

__all__ = ["FullyConnectedHyperprior", "Hyperprior", "LstmHyperprior", "SummaryHyperprior"]
