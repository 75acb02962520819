"""Sun et al. 2021, Table 1: ABPML compared with Bayesian meta-learners."""

from ppl_meta.studies import Experiment, published, with_control, with_query_statistics

EXPERIMENT = Experiment(
    "sun_table1", __doc__, with_control(with_query_statistics([row for row, _ in published("1")])), "ABPML"
)

if __name__ == "__main__":
    EXPERIMENT.main()
