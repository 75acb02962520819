"""A hyperprior of your own for E³BM, on synthetic features with wrong labels."""

import numpy as np
import torch
from torch import nn

import ppl_meta as pm


class StepNetwork(nn.Module):
    def __init__(self, inputs, outputs, steps, hidden):
        super().__init__()
        self.task_projection = nn.Linear(inputs, hidden)
        self.step_embedding = nn.Embedding(steps, hidden)
        self.output = nn.Linear(hidden, outputs)

    def forward(self, inputs, step, memory):
        hidden = self.task_projection(inputs) + self.step_embedding(step[None])
        return self.output(hidden.tanh()), memory


class SizeHyperprior(pm.Hyperprior):
    """Reads the mean class size and the feature variance, instead of the mean feature."""

    def __init__(self, hidden: int = 16):
        super().__init__()
        self.hidden = hidden

    def describe(self, mean, features, slots):
        mask = (slots >= 0).flatten(1).to(mean)  # -1 marks padding
        distances = (features - mean[:, None]).square().mean(2).gather(1, slots.clamp(min=0).flatten(1))
        variance = (distances * mask).sum(1) / mask.sum(1)
        class_size = mask.sum(1) / slots.shape[1]
        return torch.stack([class_size.log(), variance.log()], 1)

    def network(self, inputs, outputs, steps):
        return StepNetwork(inputs, outputs, steps, self.hidden)


def main(iterations=100, episodes=200):
    rng, labels = np.random.default_rng(0), np.repeat(range(40), 40)
    features = rng.normal(size=(40, 16))[labels] + rng.normal(size=(len(labels), 16))
    dataset = pm.dataset_from_features(features.astype("f4"), labels)

    learner = pm.Imprinting(hyperprior=SizeHyperprior(rate_scale=0.2, vote_scale=0.2))
    run = pm.meta_train(learner, dataset, most_shots=20, most_label_noise=0.5, iterations=iterations)
    print(pm.evaluate(run.learner, run.dataset.test, episodes, shots=10))


if __name__ == "__main__":
    main()
