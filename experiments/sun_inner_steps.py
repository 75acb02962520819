"""Sun et al. 2021: the number of inner steps, D. The paper has no D = 0."""

from dataclasses import replace

from ppl_meta.studies import Experiment, published, with_control, with_query_statistics

ROWS = [
    row.changed(record["setting"], inner={"steps": int(record["setting"][2:])})
    for row, record in published("Effect of D")
]
ZERO_STEP_ROWS = [
    replace(row, published="").changed("D=0", inner={"steps": 0}) for row in ROWS if row.label == "D=1"
]
EXPERIMENT = Experiment(
    "sun_inner_steps", __doc__, with_control(with_query_statistics(ZERO_STEP_ROWS + ROWS)), "D=5"
)

if __name__ == "__main__":
    EXPERIMENT.main()
