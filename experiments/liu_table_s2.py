"""Liu et al. 2020, Table S2: the hyperprior's network and inputs, against MAML and a five-MAML ensemble."""

from ppl_meta.studies import Experiment, Row, published, with_control, with_query_statistics


def set_hyperprior(row: Row, setting: str) -> Row:
    """Copy `row` with the hyperprior that `setting` names, such as "LSTM inductive"."""
    network, inputs = setting.split()
    hyperprior = {"name": network.lower(), "transductive": inputs == "transductive"}
    return row.changed(f"E³BM, {setting}", hyperprior=hyperprior)


ROWS = [
    set_hyperprior(row, record["setting"]) if row.method == "e3bm-maml" else row
    for row, record in published("S2")
]
EXPERIMENT = Experiment(
    "liu_table_s2", __doc__, with_control(with_query_statistics(ROWS)), "E³BM, LSTM inductive"
)

if __name__ == "__main__":
    EXPERIMENT.main()
