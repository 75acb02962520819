"""Sun et al. 2021, Table 3: trained with 5 ways, and tested with more."""

from ppl_meta.studies import Experiment, published, with_control, with_query_statistics

EXPERIMENT = Experiment(
    "sun_table3", __doc__, with_control(with_query_statistics([row for row, _ in published("3")])), "ABPML"
)

if __name__ == "__main__":
    EXPERIMENT.main()
