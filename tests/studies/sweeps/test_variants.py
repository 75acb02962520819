"""Expanding `--vary` into variants."""

from ppl_meta.studies.code import InMemoryUserCode
from ppl_meta.studies.sweeps.variants import expand_variant_grid
from ppl_meta.utils.command_line import parse_vary_option


def test_vary_option_accepts_inline_tables():
    key, values = parse_vary_option('guide=conjugate, {name="low-rank", rank=2},custom.py:Custom,0.5')
    assert (key, values) == ("guide", ["conjugate", {"name": "low-rank", "rank": 2}, "custom.py:Custom", 0.5])
    variants = expand_variant_grid({key: values}, {}, InMemoryUserCode())
    assert [variant.overrides for variant in variants] == [{"guide": value} for value in values]
