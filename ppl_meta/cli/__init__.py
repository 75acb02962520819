"""The command line. Commands import the library lazily, so that --help is fast."""

import gc
import os
from typing import Any

import click

from ppl_meta import __version__
from ppl_meta.cli.compare import compare
from ppl_meta.cli.demo import demo
from ppl_meta.cli.diagnose import diagnose
from ppl_meta.cli.evaluate import evaluate
from ppl_meta.cli.export import export
from ppl_meta.cli.listing import list_builtins
from ppl_meta.cli.predict import predict
from ppl_meta.cli.selftest import selftest
from ppl_meta.cli.suggest import suggest
from ppl_meta.cli.sweep import sweep
from ppl_meta.cli.train import pretrain, train
from ppl_meta.utils.command_line import Script

_GC_ALLOCATION_THRESHOLD = 100_000


class _CommandGroup(Script, click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        # OpenMP reads this when PyTorch loads. By default its idle threads spin for milliseconds after each
        # operation, which slows training tenfold if other processes compete for the cores.
        if "OMP_WAIT_POLICY" not in os.environ:
            os.environ.setdefault("GOMP_SPINCOUNT", "3000")
        # PyTorch's imports create a million long-lived objects. Collecting among them takes up to a second
        # during the imports, and as long again at exit.
        gc.set_threshold(_GC_ALLOCATION_THRESHOLD)
        return super().invoke(ctx)


@click.group(
    cls=_CommandGroup,
    commands=[
        demo,
        train,
        pretrain,
        evaluate,
        predict,
        suggest,
        export,
        diagnose,
        compare,
        sweep,
        selftest,
        list_builtins,
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, prog_name="ppl-meta")
def main() -> None:
    """Bayesian few-shot image classification. Start with `ppl-meta demo`."""
