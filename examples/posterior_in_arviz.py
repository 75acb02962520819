"""Export a posterior to ArviZ. Usage: python examples/posterior_in_arviz.py RUN"""

import sys
from pathlib import Path

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import torch

import ppl_meta as pm
from ppl_meta.diagnostics import to_arviz


def main(run_directory):
    run = pm.load_run(run_directory)
    test = run.dataset.test
    rows = torch.stack([test.rows_of(index)[:5] for index in range(3)])
    names = np.array(test.classes[:3])

    posterior = run.learner.adapt(test.images(rows[:, :3].flatten()), names.repeat(3))
    data = to_arviz(posterior, test.images(rows[:, 3:].flatten()), names.repeat(2))

    first_dimensions = {"latent": [0, 1]}
    print(az.summary(data, var_names=["prototypes"], coords=first_dimensions, kind="stats"))
    print(az.loo(data, var_name="loo_labels"))
    az.plot_forest(data, var_names=["prototypes"], coords=first_dimensions)
    plt.savefig(Path(run_directory) / "forest.png", bbox_inches="tight")


if __name__ == "__main__":
    main(sys.argv[1])
