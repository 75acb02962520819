"""Rank priors on a run's embeddings. Usage: python examples/sweep_priors.py RUN OUTPUT_DIRECTORY"""

import sys

import ppl_meta as pm


def main(run, output_directory, **options):
    vary = {"prior": ["gaussian", "mixture", pm.StudentTPrior(df=8)], "guide": ["attention"]}
    result = pm.sweep(run, vary, output_directory, seeds=2, **options)
    print(result)
    best_run = pm.load_run(result.best["runs"][0])
    print(pm.evaluate(best_run.learner, best_run.dataset.test, result.setting["episodes"]))


if __name__ == "__main__":
    main(*sys.argv[1:])
