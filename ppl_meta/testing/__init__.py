"""Contract checks for user-defined parts, and a self-test of the accelerated training step."""

from ppl_meta.testing.contract import PartContract, check_part
from ppl_meta.testing.self_test import selftest

__all__ = ["PartContract", "check_part", "selftest"]
