"""Sun et al. 2021, Fig. 2a: ABPML on Omniglot with other ways at test time."""

from ppl_meta.studies import Experiment, plots, published, with_query_statistics

ROWS = [row.changed(f"Trained {record['train_ways']}-way") for row, record in published("Fig. 2a")]
EXPERIMENT = Experiment(
    "sun_ways",
    __doc__,
    with_query_statistics(ROWS),
    "Trained 5-way",
    lambda figure, results: plots.curves(figure.subplots(), results, "ways"),
)

if __name__ == "__main__":
    EXPERIMENT.main()
