"""Sun et al. 2021, Fig. 3: reliability diagrams. The table gives ECE / MCE, with no published value."""

from ppl_meta.studies import Experiment, Row, plots, with_query_statistics

ROWS = [
    Row(label, label.lower(), dataset, shots=shots)
    for dataset in ("omniglot", "mini-imagenet")
    for shots in (1, 5)
    for label in ("ABPML", "MAML")
]
EXPERIMENT = Experiment(
    "sun_reliability",
    __doc__,
    with_query_statistics(ROWS),
    "ABPML",
    plots.reliability_diagrams,
    "{0[ece]:.3f} / {0[mce]:.3f}".format,
)

if __name__ == "__main__":
    EXPERIMENT.main()
