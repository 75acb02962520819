"""Liu et al. 2020, Fig. S1: validation accuracy during meta-training, with and without E³BM."""

from matplotlib.figure import Figure

from ppl_meta.studies import Experiment, Row, plots

ROWS = [
    Row(label, method, dataset, shots=shots, settings={"encoder": "resnet25"})
    for dataset in ("mini-imagenet", "tiered-imagenet", "fc100")
    for shots in (1, 5)
    for label, method in (("MTL", "mtl"), ("MTL+E³BM", "e3bm-mtl"))
]


def plot_validation_curves(figure: Figure, results: list[dict]) -> None:
    for axes, group in plots.panels(figure, results, lambda result: result["column"]):
        for result in group:
            points = [
                (record["iteration"], 100 * record["val_accuracy"]) for record in plots.validations(result)
            ]
            axes.plot(*zip(*points, strict=True), ".-", label=plots.plain(result["label"]))
        axes.set(xlabel="Updates", ylabel="Validation accuracy, %")
        axes.legend(frameon=False)


EXPERIMENT = Experiment("liu_curves", __doc__, ROWS, "MTL+E³BM", plot_validation_curves)

if __name__ == "__main__":
    EXPERIMENT.main()
