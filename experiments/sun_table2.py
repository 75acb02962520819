"""Sun et al. 2021, Table 2: ABPML compared with metric learners and MAML, on natural images."""

from ppl_meta.studies import Experiment, published, with_control, with_query_statistics

ROWS = [row for row, _ in published("2")]
EXPERIMENT = Experiment("sun_table2", __doc__, with_control(with_query_statistics(ROWS)), "ABPML")

if __name__ == "__main__":
    EXPERIMENT.main()
