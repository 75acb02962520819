"""Sun et al. 2021, Fig. 2b: ABPML on Omniglot with other shots at test time."""

from ppl_meta.studies import Experiment, plots, published, with_query_statistics

ROWS = [row.changed(f"Trained {record['train_ways']}-way") for row, record in published("Fig. 2b")]
EXPERIMENT = Experiment(
    "sun_shots",
    __doc__,
    with_query_statistics(ROWS),
    "Trained 5-way",
    lambda figure, results: plots.curves(figure.subplots(), results, "shots"),
)

if __name__ == "__main__":
    EXPERIMENT.main()
