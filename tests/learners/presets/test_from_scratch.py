"""The from-scratch settings of `joint-prototypes`."""

import pytest

from ppl_meta.training.methods import create_learner_from_settings, get_method_settings
from ppl_meta.training.specs import merge_settings


def get_joint_settings(dataset, **changes):
    return merge_settings(get_method_settings("joint-prototypes", dataset, changes), changes)


@pytest.mark.parametrize(
    ("dataset", "changes", "expected"),
    [
        ("mini-imagenet", {}, True),
        ("fc100", {"encoder": "resnet12"}, True),
        ("mini-imagenet", {"inner": {"steps": 1}}, False),
        ("mini-imagenet", {"normalisation": "support"}, False),
        ("mini-imagenet", {"mirror": False}, False),
        ("omniglot", {}, False),
        ("own", {}, False),
    ],
)
def test_mirror_averaging_is_enabled_only_where_supported(dataset, changes, expected):
    assert (
        create_learner_from_settings(get_joint_settings(dataset, classes=6, **changes))[0].mirror_average
        == expected
    )


def test_shift_averaging_is_enabled_only_for_unadapted_character_encoders():
    cases = ("omniglot", {}), ("omniglot", {"inner": {"steps": 1}}), ("cub", {}), ("own", {})
    learners = (
        create_learner_from_settings(get_joint_settings(dataset, classes=6, **changes))[0]
        for dataset, changes in cases
    )
    assert [learner.shift_average for learner in learners] == [1, 0, 0, 0]


@pytest.mark.parametrize(
    ("dataset", "classes", "expected"),
    [("cub", 6, True), ("cub", None, False), ("omniglot", 6, False), ("own", 6, False)],
)
def test_rotation_needs_a_natural_image_benchmark_and_a_classifier(dataset, classes, expected):
    learner = create_learner_from_settings(get_joint_settings(dataset, classes=classes))[0]
    assert bool(learner.build((3, 16, 16)).regulariser) == expected


def test_crop_override_replaces_the_preset_crop():
    assert "shift" not in get_joint_settings(
        "cub", smallest_crop=0.5
    ) and "smallest_crop" not in get_joint_settings("own", shift=2)
