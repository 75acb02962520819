"""Ablations of ABPML on mini-ImageNet: one change per row, with its paired gain. Use --split val."""

from dataclasses import replace

from ppl_meta.studies import Experiment, Row, tables, with_control

CHANGES = {
    "Query statistics": {"normalisation": "query"},
    "Episode statistics": {"normalisation": "episode"},
    "Constant learning rate, no clipping": {"schedule": "constant", "clip_norm": 1e9},
    "Prior under the meta-learned weights": {"prior": {"held": True}},
    "sigmoid(r²)": {"embedding": {"link": "sigmoid-square"}},
    "w = b = 1": {"embedding": {"spread": 1.0}},
    "No KL": {"objective": {"kl_weight": 0}},
    "Resized crops": {"smallest_crop": 0.08},
    "No augmentation": {"augment": False},
}
"""Each label's overrides: the paper's own choices, or those of the code that it probably followed."""
BASELINES = [Row("ABPML", "abpml", "mini-imagenet", shots=shots) for shots in (1, 5)]
ROWS = BASELINES + [
    replace(row.changed(label, **overrides), against={"base": row.label})
    for label, overrides in CHANGES.items()
    for row in BASELINES
]


def format_result(result: dict) -> str:
    gain = tables.percent(result.get("over_base"), result.get("over_base_ci95"), "+")
    return tables.accuracy(result) + (gain and f", gain {gain}")


EXPERIMENT = Experiment("diagnosis", __doc__, with_control(ROWS), "ABPML", measured=format_result)

if __name__ == "__main__":
    EXPERIMENT.main()
