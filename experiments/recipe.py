"""The default joint-prototypes model on each data set. Parentheses give ABPML's published value."""

from dataclasses import replace

from ppl_meta.studies import Experiment, Row, published, tables, with_control

PUBLISHED = published("1", method="ABPML", dataset="Omniglot") + published("2", method="ABPML")
EVALUATIONS = [row for row, _ in PUBLISHED] + [Row("", "", "fc100", shots=shots) for shots in (1, 5)]
# One 1-shot run serves both evaluations.
ROWS = [
    replace(row, label="joint-prototypes", method="joint-prototypes", settings={"shots": 1}, calibrated=True)
    for row in EVALUATIONS
]
EXPERIMENT = Experiment(
    "recipe",
    __doc__,
    with_control(ROWS),
    "joint-prototypes",
    measured=tables.accuracy_and_ece,
)

if __name__ == "__main__":
    EXPERIMENT.main()
