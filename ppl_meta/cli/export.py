"""The `export` command."""

from pathlib import Path

import click

import ppl_meta
from ppl_meta.cli import options


@click.command()
@click.argument("posterior_path", type=options.PATH_TYPE, metavar="POSTERIOR")
@click.option(
    "--out", "output_path", type=options.PATH_TYPE, required=True, metavar="FILE", help="The ONNX file."
)
@options.trust_code_option
def export(posterior_path: Path, output_path: Path, trust_code: bool) -> None:
    """Export a saved posterior to ONNX, with its encoder, calibration and class names.

    POSTERIOR is a file from `ppl-meta predict --save`. This needs the onnx extra.
    """
    posterior = ppl_meta.load_posterior(posterior_path, device="cpu", trust_code=trust_code)
    ppl_meta.export_onnx(posterior, output_path)
