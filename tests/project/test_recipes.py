import re

import pytest

from helpers import ROOT
from launching import run_on_two_ranks


@pytest.mark.parametrize("framework", ["accelerate", "fabric", "lightning", "trainer"])
def test_a_recipe_trains_identical_replicas_on_fewer_bytes(framework, tmp_path):
    output = run_on_two_ranks(ROOT / f"scripts/recipes/with_{framework}.py", cwd=tmp_path)
    first, second = re.findall(r"loss ([\d.]+), 30 steps, ([\d.]+)x fewer", output)
    assert first[0] == second[0] and float(first[0]) < 0.85  # Untrained, it is above 1.
    assert min(float(first[1]), float(second[1])) > 12
