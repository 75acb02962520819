"""A figure of one episode's images and predictions."""

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from torch import Tensor

from ppl_meta.data import EpisodeSampler, Split
from ppl_meta.errors import InputError
from ppl_meta.evaluation.episodes import create_episode_keys
from ppl_meta.learners.base.learner import Learner
from ppl_meta.structures.episode import EpisodeShape

CORRECT_COLOR, INCORRECT_COLOR = "#1b7f5c", "#c8321e"
_IMAGE_SIZE, _SUPPORT_QUERY_GAP = 0.68, 0.5


def _draw_image(ax: Axes, image: Tensor, left: float, top: float, color: str) -> None:
    pixels = image.expand(3, -1, -1).permute(1, 2, 0).clamp(0, 1).cpu().numpy()
    ax.imshow(pixels, extent=(left, left + _IMAGE_SIZE, top + _IMAGE_SIZE, top))
    ax.add_patch(Rectangle((left, top), _IMAGE_SIZE, _IMAGE_SIZE, fill=False, edgecolor=color, linewidth=1.5))


def plot_episode(
    learner: Learner, source: Split, shape: EpisodeShape, seed: int = 0, ax: Axes | None = None
) -> Axes:
    """Plot one row per class: its support images, then its queries with their predictions.

    Args:
        learner: The learner that predicts.
        source: The split to sample the episode from.
        shape: The episode's ways, shots and queries.
        seed: The seed of the episode.
        ax: The axes to draw on. Defaults to a new figure.
    """
    if source.framing.features:
        raise InputError("An episode of feature vectors has no images to show.")
    ways, shots, queries = shape
    keys = create_episode_keys(seed, 1, torch.device("cpu"))
    episode = EpisodeSampler(source.reframed(learner.framing), shape, keys.device).sample_episode(keys)
    support, query = episode.support.images[0], episode.query[0]
    side = episode.support.side if learner.side_size else None
    posterior = learner.adapt(support, torch.arange(ways).repeat_interleave(shots), side=side)
    confidence, predicted = posterior.predict(query).cpu().max(-1)

    width = shots + _SUPPORT_QUERY_GAP + queries
    ax = ax or Figure(figsize=(0.9 * width + 0.8, 0.9 * ways + 0.6), layout="constrained").subplots()
    for index, image in enumerate(support):
        _draw_image(ax, image, index % shots, index // shots, "#555555")
    for index, image in enumerate(query):
        row, left = index // queries, shots + _SUPPORT_QUERY_GAP + index % queries
        color = CORRECT_COLOR if predicted[index] == row else INCORRECT_COLOR
        _draw_image(ax, image, left, row, color)
        caption = f"{'✓' if color == CORRECT_COLOR else '✗'} {predicted[index] + 1}: {confidence[index]:.0%}"
        ax.text(
            left + _IMAGE_SIZE / 2,
            row + _IMAGE_SIZE + 0.05,
            caption,
            ha="center",
            va="top",
            size=8,
            color=color,
        )
    ax.text(0, -0.12, "Support")
    ax.text(shots + _SUPPORT_QUERY_GAP, -0.12, "Queries, with the predicted class and its probability")
    ax.set(xlim=(-0.1, width - 0.2), ylim=(ways, -0.4), xticks=[], frame_on=False)
    ax.set_yticks([row + _IMAGE_SIZE / 2 for row in range(ways)], [f"Class {row + 1}" for row in range(ways)])
    ax.tick_params(length=0)
    return ax
