"""Every built-in part satisfies `PartContract`."""

import pytest

from ppl_meta import available
from ppl_meta.component.user_code import UserCode
from ppl_meta.testing import PartContract
from ppl_meta.training.specs import create_part
from tests.part_combinations import COMBINATIONS, WITH_AUTOMATIC_GUIDE, get_name


class TestBuiltInParts(PartContract):
    @pytest.fixture(
        autouse=True,
        params=COMBINATIONS + WITH_AUTOMATIC_GUIDE,
        ids=lambda parts: f"{get_name(parts['prior'])} {parts.get('likelihood', '')}",
    )
    def select_combination(self, request):
        self.combination = request.param

    def parts(self):
        return {kind: create_part(kind, spec, UserCode()) for kind, spec in self.combination.items()}


@pytest.mark.parametrize("kind", ["prior", "guide", "likelihood", "objective"])
def test_combinations_cover_all_builtin_parts(kind):
    specs = [combination[kind] for combination in COMBINATIONS + WITH_AUTOMATIC_GUIDE if kind in combination]
    assert set(map(get_name, specs)) == set(available()[kind + "s"])
