"""Compare per-task inner-loop schedules with a shared one: `e3bm-imprinting` and its tuned λ = 0 ablation.

FEATURES is an .npz file of embeddings. If it is missing, it is created from mini-ImageNet with a ResNet-18.
Each variant searches the same grid on the validation classes, and its best settings are tested with several
seeds. Finished runs in --out are reused.
"""

import itertools
from pathlib import Path

import click
import numpy as np
import torch
from matplotlib.figure import Figure

import ppl_meta as pm
from ppl_meta.studies import (
    Mean,
    Script,
    difference,
    mean_over_seeds,
    plots,
    schedules,
    settings_from,
    tables,
)

METHOD, ENCODER, IMAGES_PER_CLASS = "e3bm-imprinting", "resnet18.a1_in1k", 60
CLASS_MEANS, ABLATION, PUBLISHED, SUMMARY = "Class means", "Twin", "Published inputs", "Summary"
VARIANTS = {
    ABLATION: {"hyperprior": {"rate_scale": 0, "vote_scale": 0}},
    PUBLISHED: {"hyperprior": {"name": "lstm", "rate_scale": 0.2, "vote_scale": 0.2}},
    SUMMARY: {},
}
NO_LEARNING = {"iterations": 1, "learning_rate": 1e-30, "inner": {"steps": 1, "rate": 1e-30}}
NOISES = 0.0, 0.2, 0.4, 0.6


def save_features(path: Path, data: Path | None) -> None:
    """Encode the first images of each class of mini-ImageNet at `data`, and save the features to `path`."""
    import timm

    network = timm.create_model(ENCODER, pretrained=True, num_classes=0).eval()
    mean, std = (torch.tensor(network.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    dataset, features, labels, splits = pm.load_dataset("mini-imagenet", data), [], [], []
    for split in (dataset.train, dataset.val, dataset.test):
        for index, label in enumerate(split.classes):
            images = split.images(split.rows_of(index)[:IMAGES_PER_CLASS])
            with torch.no_grad():
                features.append(network((images - mean) / std))
            labels += [label] * len(images)
            splits += [split.name] * len(images)
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez(path, features=torch.cat(features).numpy(), labels=labels, split=splits)


def train_or_resume(features: Path, directory: Path, settings: dict) -> pm.Run:
    """Train `METHOD` with `settings` on the file `features`, or resume the run in `directory`."""
    options = {"data": features, "resume": directory.exists(), "progress": False, "calibrate": False}
    return pm.train_method(METHOD, None, directory, settings, **options)


def tune_variant(
    variant: str, features: Path, out: Path, overrides: dict, grid: list[tuple[int, float]], seed_count: int
) -> list[pm.Run]:
    """Select the steps and learning rate of `variant` from `grid` with seed 0. Return a run per seed."""

    def train_variant(steps: int, rate: float, seed: int) -> pm.Run:
        settings = {"inner": {"steps": steps}, "learning_rate": rate, "seed": seed}
        name = f"{variant.lower().replace(' ', '-')}-{steps}-{rate:g}-{seed}"
        return train_or_resume(features, out / name, overrides | VARIANTS[variant] | settings)

    accuracies = {}
    for steps, rate in grid:
        history = train_variant(steps, rate, 0).history
        accuracies[steps, rate] = max(record.get("val_accuracy", 0) for record in history)
        click.echo(
            f"{variant}, {steps} steps, rate {rate:g}: {accuracies[steps, rate]:.2%} in validation", err=True
        )
    best = max(grid, key=accuracies.__getitem__)
    return [train_variant(*best, seed) for seed in range(seed_count)]


def build_table_row(label: str, runs: dict[str, list[pm.Run]], split: pm.Split, **options) -> list[str]:
    """Score the raw predictions of `runs` on the same episodes of `split`. `options` go to `evaluate`."""

    def format_mean(mean: Mean, sign: str = "") -> str:
        return tables.percent(mean.value, mean.ci95, sign)

    scores = {
        variant: torch.stack(
            [pm.evaluate(run.learner, split, raw=True, **options).episode_accuracy for run in seed_runs]
        )
        for variant, seed_runs in runs.items()
    }
    return [
        label,
        *(format_mean(mean_over_seeds(scores[variant])) for variant in (CLASS_MEANS, ABLATION, SUMMARY)),
        *(
            format_mean(difference(scores[variant], scores[ABLATION]), "+")
            for variant in (PUBLISHED, SUMMARY)
        ),
    ]


def plot_schedules(runs: dict[str, list[pm.Run]], split: pm.Split, shot_counts: tuple[int, ...]) -> Figure:
    """Plot the median and the 10–90% range of α and v of `runs` on `split`, for each of `shot_counts`."""
    figure = Figure((1 + 3.1 * len(shot_counts), 5.4), layout="constrained")
    grid = figure.subplots(2, len(shot_counts), sharex=True, sharey="row", squeeze=False)
    curves = [(SUMMARY, noise, f"{noise:.0%} wrong labels", "-") for noise in NOISES]
    curves.append((ABLATION, 0.0, "Twin, on every task", "--"))
    colors = "#0b4f8a", "#4fa3d1", "#e8a33d", "#b5301c", "black"
    for column, shots in zip(grid.T, shot_counts, strict=True):
        for (variant, noise, label, style), color in zip(curves, colors, strict=True):
            rates_and_weights = schedules(runs[variant][0].learner, split, shots=shots, label_noise=noise)
            for axes, values in zip(column, rates_and_weights, strict=True):
                steps = np.arange(1, values.shape[1] + 1)
                low, median, high = np.percentile(values.numpy(), [10, 50, 90], axis=0)
                axes.plot(steps, median, style, marker=".", color=color, label=label)
                axes.fill_between(steps, low, high, color=color, alpha=0.15, linewidth=0)
                axes.xaxis.get_major_locator().set_params(integer=True)
        for axes in column:
            axes.axhline(0, color="grey", linewidth=0.5)
        column[0].set(title=f"{shots} shots")
        column[1].set(xlabel="Inner step")
    grid[0, 0].set(ylabel="Rate α")
    grid[1, 0].set(ylabel="Vote v")
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    return figure


@click.command(cls=Script, help=__doc__)
@click.argument("features", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--data", type=click.Path(exists=True, path_type=Path), help="The path of mini-ImageNet.")
@click.option(
    "--steps", type=int, multiple=True, default=(8,), show_default=True, help="Inner steps to search."
)
@click.option(
    "--rate",
    type=float,
    multiple=True,
    default=(0.03, 0.1, 0.3),
    show_default=True,
    help="Learning rates to search.",
)
@click.option(
    "--shots", type=int, multiple=True, default=(5, 10, 30), show_default=True, help="Shots to evaluate."
)
@click.option("--seeds", type=click.IntRange(1, 100), default=3, show_default=True)
@click.option(
    "--episodes", type=click.IntRange(2), default=200, show_default=True, help="Episodes per condition."
)
@click.option("--split", type=click.Choice(["test", "val"]), default="test", show_default=True)
@click.option(
    "--set", "assignments", multiple=True, metavar="KEY=VALUE", help="Override a setting in every run."
)
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), default="runs/e3bm-schedules")
def main(features: Path, data: Path | None, shots: tuple[int, ...], out: Path, **options) -> None:
    if features.suffix != ".npz":
        raise pm.InputError(f"FEATURES must be an .npz file, not {features}.")
    overrides, episodes = settings_from(options["assignments"]), options["episodes"]
    if conflicts := sorted(overrides.keys() & {"hyperprior", "inner", "learning_rate", "seed"}):
        raise pm.InputError(f"--set cannot override {conflicts[0]}, because the experiment chooses it.")
    if not features.exists():
        save_features(features, data)
    grid = list(itertools.product(options["steps"], options["rate"]))
    runs = {CLASS_MEANS: [train_or_resume(features, out / "class-means", overrides | NO_LEARNING)]}
    runs |= {
        variant: tune_variant(variant, features, out, overrides, grid, options["seeds"])
        for variant in VARIANTS
    }
    for variant in VARIANTS:
        config = runs[variant][0].config
        steps, rate = config.learner["inner"]["steps"], config.training["learning_rate"]
        click.echo(f"{variant} did best in validation with {steps} steps and rate {rate:g}.", err=True)

    split, training = runs[ABLATION][0].dataset.split(options["split"]), runs[ABLATION][0].config.training
    mixed_options = {
        "shots": training["most_shots"] or training["shots"],
        "label_noise": training["most_label_noise"],
        "mixed": True,
    }
    conditions = list(itertools.product(shots, NOISES))
    rows = [
        build_table_row(
            "Mixed, as in training", runs, split, episodes=episodes * len(conditions), **mixed_options
        )
    ]
    rows += [
        build_table_row(
            f"{count} shots, {noise:.0%} wrong",
            runs,
            split,
            episodes=episodes,
            shots=count,
            label_noise=noise,
        )
        for count, noise in conditions
    ]
    header = ["Tasks", CLASS_MEANS, ABLATION, SUMMARY, f"{PUBLISHED} − twin", f"{SUMMARY} − twin"]
    text = tables.Table(header, rows).markdown()
    (out / "accuracy.md").write_text(text + "\n", encoding="utf-8")
    plots.save(plot_schedules(runs, split, shots), out / "schedules")
    click.echo(text)


if __name__ == "__main__":
    main()
