"""Train the paper's method, evaluate it, and classify with a posterior."""

import ppl_meta as pm


def main(iterations=200, episodes=200):
    learner = pm.PrototypeLearner(pm.Conv4(), pm.SupportPrior(), pm.HarmonicGuide(), pm.PlugIn())
    run = pm.meta_train(learner, pm.load_dataset("glyphs"), ways=5, shots=1, queries=5, iterations=iterations)
    print(pm.evaluate(run.learner, run.dataset.test, episodes))

    test = run.dataset.test  # 24 images of each class, sorted by class
    posterior = run.learner.adapt(test.images([0, 1, 24, 48]), ["first", "first", "second", "third"])
    print(posterior.classes, posterior.predict(test.images([2, 25, 49])))


if __name__ == "__main__":
    main()
