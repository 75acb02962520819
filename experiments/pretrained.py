"""Compare empirical Bayes on a pretrained encoder with the nearest class mean on the same features."""

import click
import torch

import ppl_meta as pm
from ppl_meta.studies import Script, difference


@click.command(cls=Script, help=__doc__)
@click.option("--encoder", default="facebook/dinov2-small", show_default=True)
@click.option("--dataset", default="mini-imagenet", show_default=True)
@click.option("--data", type=click.Path(exists=True), help="The path of the data set.")
@click.option("--split", default="test", show_default=True)
@click.option("--episodes", default=600, show_default=True)
def main(encoder: str, dataset: str, data: str | None, split: str, episodes: int) -> None:
    network, device = pm.Pretrained(encoder), "cuda" if torch.cuda.is_available() else "cpu"
    learners = pm.EmpiricalBayes(network).to(device), pm.ProtoNet(network).to(device)
    source = pm.load_dataset(dataset, data).split(split)
    for shots in (1, 5):
        result, baseline = (
            pm.evaluate(learner, source, episodes, ways=5, shots=shots) for learner in learners
        )
        gain = difference(result.episode_accuracy[None], baseline.episode_accuracy[None])
        click.echo(result)
        click.echo(f"  nearest class mean {baseline.accuracy:.2%}; ours {gain.value:+.2%} ± {gain.ci95:.2%}")


if __name__ == "__main__":
    main()
