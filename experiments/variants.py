"""Each prior, guide, likelihood and objective under one small budget, on Omniglot."""

from ppl_meta.studies import Experiment, Row, tables, with_control

BUDGET = {"queries": 3, "tasks": 4, "iterations": 300, "validate_every": 150, "validation_episodes": 100}
BUDGET |= {"encoder": {"filter_scale": 1 / 3}}  # the same initial weights for both methods
SEMI_AMORTIZED = {"guide": "semi-amortized", "inner": {"steps": 3, "rate": 0.5}}
ABPML, BAYES = "abpml", "bayes-prototypes"
VARIANTS = {
    "abpml": (ABPML, {}),
    "abpml-no-kl": (ABPML, {"objective": {"kl_weight": 0}}),
    "abpml-no-inner-step": (ABPML, {"inner": {"steps": 0}}),
    "abpml-average": (ABPML, {"guide": "average"}),
    "abpml-sampled": (ABPML, {"likelihood": "sampled"}),
    "bayes-prototypes": (BAYES, {}),
    "standard-normal": (BAYES, {"prior": "standard-normal"}),
    "set-network": (BAYES, {"prior": "set-network"}),
    "hierarchical": (BAYES, {"prior": "hierarchical"}),
    "two-covariance": (BAYES, {"prior": "two-covariance"}),
    "wishart": (BAYES, {"prior": "wishart", "likelihood": "class-covariance"}),
    "diagonal-wishart": (BAYES, {"prior": "diagonal-wishart", "likelihood": "class-covariance"}),
    "attention": (BAYES, {"guide": "attention"}),
    "attention-student-t": (BAYES, {"guide": "attention", "prior": "student-t"}),
    "attention-mixture": (BAYES, {"guide": "attention", "prior": "mixture"}),
    "low-rank": (BAYES, {"guide": {"name": "low-rank", "start": "conjugate"}}),
    "flow": (BAYES, {"guide": {"name": "flow", "start": "conjugate"}}),
    "point-mass": (BAYES, {"guide": {"name": "point-mass", "start": "conjugate"}}),
    "semi-amortized": (BAYES, SEMI_AMORTIZED),
    "importance-weighted": (BAYES, SEMI_AMORTIZED | {"objective": "importance-weighted"}),
    "sampled": (BAYES, {"likelihood": "sampled"}),
    "expected-log": (BAYES, {"outer": {"query": "expected-log"}}),
    "horseshoe": (BAYES, {"prior": "horseshoe"}),
    "moment-matched": (BAYES, {"guide": "moment-matched", "prior": "student-t"}),
    "normal-gamma": (BAYES, {"likelihood": "normal-gamma"}),
    "student-t-noise": (BAYES, {"likelihood": "student-t"}),
    "mislabelled": (BAYES, {"likelihood": "mislabelled"}),
    "von-mises-fisher": (BAYES, {"likelihood": "von-mises-fisher"}),
    "several-prototypes": (BAYES, {"likelihood": "several-prototypes"}),
    "semi-supervised": (BAYES, {"likelihood": "semi-supervised", "unlabelled": 1}),
}
ROWS = [
    Row(label, method, "omniglot", shots=2, settings=BUDGET | overrides)
    for label, (method, overrides) in VARIANTS.items()
]


def format_scores(result: dict) -> str:
    return f"{tables.accuracy(result)}, NLL {result['nll']:.3f}, ECE {result['ece']:.3f}"


EXPERIMENT = Experiment("variants", __doc__, with_control(ROWS, **BUDGET), BAYES, measured=format_scores)

if __name__ == "__main__":
    EXPERIMENT.main()
