"""Liu et al. 2020, Fig. S2: each inner step's learning rate α and ensemble weight v during meta-training."""

from matplotlib import colormaps
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ppl_meta.studies import Experiment, Row, plots

ROWS = [
    Row(label, "e3bm-mtl", dataset, shots=shots, settings={"encoder": "resnet25"} | overrides)
    for dataset in ("mini-imagenet", "tiered-imagenet", "fc100")
    for shots in (1, 5)
    for label, overrides in (
        ("MTL+E³BM", {}),
        ("MTL+E³BM, constrained", {"hyperprior": {"constrained": True}}),
    )
]


def plot_schedules(figure: Figure, results: list[dict]) -> None:
    figure.set_size_inches(11, 3 * len(results))
    for subplots, result in zip(figure.subplots(len(results), 2, squeeze=False), results, strict=True):
        records = [record for record in plots.validations(result) if "rates" in record]
        step_count = len(records[0]["rates"]) if records else 0
        color_scale = ScalarMappable(Normalize(1, max(step_count, 2)), colormaps["viridis"])
        for axes, key, name in zip(subplots, ("rates", "votes"), ("Rate α", "Vote v"), strict=True):
            for step in range(step_count):
                points = [(record["iteration"], record[key][step]) for record in records]
                axes.plot(*zip(*points, strict=True), ".-", color=color_scale.to_rgba(step + 1))
            axes.set(xlabel="Updates", ylabel=name, title=plots.plain("{label}\n{column}".format(**result)))
        figure.colorbar(color_scale, ax=subplots, label="Inner step", ticks=MaxNLocator(integer=True))


EXPERIMENT = Experiment("liu_schedule", __doc__, ROWS, "MTL+E³BM", plot_schedules)

if __name__ == "__main__":
    EXPERIMENT.main()
