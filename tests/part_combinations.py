"""Specs of compatible parts that together cover every built-in part."""

LEARNED_ADAM = {"steps": 2, "rate": 0.01, "optimiser": "adam", "learn_rates": True}
COMBINATIONS = [
    {"prior": "support", "guide": "harmonic", "likelihood": "plug-in", "objective": "abpml"},
    {"prior": "standard-normal", "guide": "average", "likelihood": "sampled", "inner": LEARNED_ADAM},
    {"prior": "gaussian", "guide": "low-rank", "likelihood": "generative", "objective": "elbo"},
    {"prior": "set-network", "guide": "point-mass", "outer": {"query": "expected-log"}},
    {
        "prior": "hierarchical",
        "guide": {"name": "semi-amortized", "start": "conjugate"},
        "likelihood": "generative",
    },
    {"prior": "student-t", "guide": "attention", "likelihood": "sampled", "objective": "importance-weighted"},
    {"prior": "mixture", "guide": "flow", "likelihood": "generative"},
    {"prior": "wishart", "guide": "conjugate", "likelihood": "class-covariance"},
    {"prior": "diagonal-wishart"},
    {
        "prior": "side-information",
        "guide": "moment-matched",
        "likelihood": "generative",
        "inner": {"steps": 0},
    },
    # `dimensions` has a gradient only below the latent size.
    {
        "prior": {"name": "two-covariance", "dimensions": 2},
        "guide": "two-covariance",
        "likelihood": "two-covariance",
    },
]
AUTOMATIC = {"name": "automatic", "steps": 1, "test_steps": 2, "particles": 4}
WITH_AUTOMATIC_GUIDE = [
    {"prior": "horseshoe", "guide": AUTOMATIC, "likelihood": "normal-gamma"},
    *(
        {"prior": "gaussian", "guide": AUTOMATIC, "likelihood": name}
        for name in ("student-t", "mislabelled", "von-mises-fisher", "several-prototypes", "semi-supervised")
    ),
]


def get_name(spec):
    return spec if isinstance(spec, str) else spec["name"]
