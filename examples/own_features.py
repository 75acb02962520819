"""Train on embeddings, then update a posterior and predict. Usage: python examples/own_features.py"""

import numpy as np

import ppl_meta as pm


def main(iterations=300):
    rng, labels = np.random.default_rng(0), np.repeat(range(40), 30)
    features = rng.normal(size=(40, 8))[labels] + 0.5 * rng.normal(size=(len(labels), 8))

    dataset = pm.dataset_from_features(features, labels)
    run = pm.meta_train(pm.PrototypeLearner(), dataset, iterations=iterations)
    print(pm.evaluate(run.learner, dataset.test, episodes=100))

    first, second, third = (features[labels == int(name)] for name in dataset.test.classes[:3])
    posterior = run.learner.adapt(np.concatenate([first[:20], second[:12]]), ["ant"] * 20 + ["bee"] * 12)
    new_examples, queries = third[:10], np.stack([first[-1], second[-1], third[-1]])

    posterior = posterior.update(new_examples, "cat")

    conformal = pm.at_error_rate(posterior, 0.1)
    print(conformal.predict_sets(queries))  # for each query, a list of classes
    print(conformal.predict_or_abstain(queries))  # for each query, a class or None


if __name__ == "__main__":
    main()
