import json
import subprocess
import sys


def test_list_prints_builtins_without_importing_torch():
    script = """
import sys
from ppl_meta.cli import main
main(["list", "--json"], standalone_mode=False)
assert "torch" not in sys.modules
"""
    names = json.loads(subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout)
    assert {
        "methods",
        "priors",
        "guides",
        "likelihoods",
        "hyperpriors",
        "encoders",
        "datasets",
    } <= names.keys()
    assert "abpml" in names["methods"] and "conv4" in names["encoders"]
