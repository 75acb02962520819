"""Compare random crops (Chen et al. 2019) with shifts for ProtoNet on Stanford Dogs.

Run it with and without --shrink.
"""

import shutil
from dataclasses import replace
from pathlib import Path

import click
from PIL import Image

from ppl_meta.studies import Experiment, Row, Script, experiment_options, resolve_dataset_path

DATASET = "stanford-dogs"


def create_rows(label_suffix: str) -> list[Row]:
    """Create rows whose labels end in `label_suffix`. One 5-shot run serves both evaluations."""
    return [
        Row(f"{name}, {label_suffix}", "protonet", DATASET, shots=shots, settings={"shots": 5} | settings)
        for name, settings in (("Crops", {"smallest_crop": 0.08}), ("Shifts", {"shift": 8}))
        for shots in (1, 5)
    ]


ROWS = create_rows("as given")
EXPERIMENT = Experiment("augmentation", __doc__, ROWS, ROWS[0].label)


def resize_images(source: Path, size: int, target: Path) -> None:
    """Replace the directory `target` with copies of the JPEGs in `source`, of `size` × `size` pixels."""
    shutil.rmtree(target, ignore_errors=True)
    for path in sorted(source.rglob("*.jpg")):
        target_path = target / path.relative_to(source)
        target_path.parent.mkdir(parents=True, exist_ok=True)
        with Image.open(path) as image:
            image.convert("RGB").resize((size, size)).save(target_path)


@click.command(cls=Script, help=__doc__, params=experiment_options("dataset"))
@click.option(
    "--shrink",
    "size",
    type=click.IntRange(16, 1024),
    help="Use a JPEG copy of --data resized to this many pixels, like the small copies of mini-ImageNet.",
)
def main(size: int | None, **options) -> None:
    if size is None:
        return EXPERIMENT.conduct(**options)
    if (data := options["data"]) is None:
        raise click.UsageError("--shrink requires --data.")
    rows, copy_directory = create_rows(f"shrunk to {size}"), options["out"] / f"augmentation-copy-{size}"
    if copy_directory.resolve() in (data.resolve(), *data.resolve().parents):
        raise click.UsageError(
            f"--data is the copy that --shrink overwrites, {copy_directory}. Pass the original."
        )
    resize_images(resolve_dataset_path(data, DATASET), size, copy_directory)
    replace(EXPERIMENT, rows=rows, subject=rows[0].label).conduct(**options | {"data": copy_directory})


if __name__ == "__main__":
    main()
