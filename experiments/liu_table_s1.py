"""Liu et al. 2020, Table S1: E³BM on each base learner and backbone. Pretraining is automatic."""

from ppl_meta.studies import Experiment, published, with_control, with_query_statistics

ENCODERS = {"4CONV": "4conv", "ResNet-12": "resnet12", "ResNet-25": "resnet25", "WRN-28-10": "wrn-28-10"}
ROWS = [
    row.changed(f"{row.label}, {record['backbone']}", encoder=ENCODERS[record["backbone"]])
    for row, record in published("S1")
]
EXPERIMENT = Experiment(
    "liu_table_s1", __doc__, with_control(with_query_statistics(ROWS)), "MTL+E³BM, ResNet-12"
)

if __name__ == "__main__":
    EXPERIMENT.main()
