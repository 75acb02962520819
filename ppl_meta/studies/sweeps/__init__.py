"""Sweeps train and rank every combination of some settings. Importing this package imports ArviZ."""

from ppl_meta.studies.sweeps.entry_point import sweep
from ppl_meta.studies.sweeps.result import Sweep

__all__ = ["Sweep", "sweep"]
