"""Check that each compatible combination of parts trains with its method's preset.

A combination passes if its initial loss is near the chance level, no update is skipped, and its validation
accuracy exceeds the untrained learner's. The exit status is 1 if any combination fails.
"""

import click

import ppl_meta as pm
from ppl_meta.studies import Script, combinations, settings_from, trial


@click.command(cls=Script, help=__doc__)
@click.option(
    "--method",
    "methods",
    multiple=True,
    default=["abpml", "e3bm-abpml", "bayes-prototypes", "joint-prototypes"],
)
@click.option("--dataset", help="The name of a built-in data set.  [default: glyphs, without --data]")
@click.option("--data", type=click.Path(exists=True), help="The path of the data set.")
@click.option("--shots", type=int, multiple=True, default=[1, 5], show_default=True)
@click.option(
    "--cover",
    type=click.IntRange(1, 5),
    default=2,
    show_default=True,
    help="1 covers each part, 2 each pair of parts, and 5 every combination.",
)
@click.option("--updates", default=100, show_default=True, help="0 checks only the initial loss.")
@click.option("--episodes", default=200, show_default=True, help="The number of validation episodes.")
@click.option(
    "--set", "assignments", multiple=True, metavar="KEY=VALUE", help="Override a setting in every run."
)
def main(
    methods: tuple[str, ...],
    dataset: str | None,
    data: str | None,
    shots: tuple[int, ...],
    cover: int,
    updates: int,
    episodes: int,
    assignments: tuple[str, ...],
) -> None:
    loaded_dataset = pm.load_dataset(dataset or (None if data else "glyphs"), data)
    overrides, faults = settings_from(assignments), []
    for method in methods:
        for parts in combinations(method, loaded_dataset, overrides, shots, cover):
            try:
                result = trial(method, loaded_dataset, overrides | parts, updates, episodes)
                faults.append(result.fault)
            except pm.DivergenceError as error:
                faults.append(result := error)
            click.echo(f"{method} {' '.join(f'{key}={value}' for key, value in parts.items())}: {result}")
    click.echo(f"{faults.count(None)} of {len(faults)} are sound.")
    if any(faults):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
