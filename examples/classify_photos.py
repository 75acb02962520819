"""Classify photos with no training. Usage: python examples/classify_photos.py SUPPORT QUERIES POSTERIOR"""

import sys

import ppl_meta as pm


def main(support_path, query_path, posterior_path):
    learner = pm.EmpiricalBayes(pm.Pretrained("timm:resnet18.a1_in1k"))
    pm.save_posterior(pm.adapt_to_files(learner, support_path), posterior_path)

    posterior = pm.load_posterior(posterior_path)  # the support images are no longer needed
    for row in pm.predict_files(posterior, query_path):
        print(row["file"], row["label"], row["probabilities"], row["novelty"])


if __name__ == "__main__":
    main(*sys.argv[1:])
