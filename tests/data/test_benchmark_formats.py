"""Each supported layout of a benchmark loads as the same data set."""

import pytest

from ppl_meta import load_dataset
from tests.data.benchmark_files import (
    IMAGES_PER_CLASS,
    SPLITS,
    combine_writers,
    load_class_lists,
    make_archive_writer,
    make_file_writer,
    make_pickle_writer,
    make_pixels,
    make_tiered_writer,
    write_file,
    write_hdf5,
    write_json_lists,
    write_official_cifar,
    write_ren_cache,
)

LAYOUTS = {
    "mini folders": ("mini-imagenet", make_file_writer("{split}/{label}/{index}.jpg")),
    "mini split by image": ("mini-imagenet", make_file_writer("{half}/{label}/0.jpg")),
    "mini flat": ("mini-imagenet", make_file_writer("images/{label}0000000{index}.jpg")),
    "mini ren": ("mini-imagenet", write_ren_cache),
    "mini ren tar": ("mini-imagenet", make_archive_writer(write_ren_cache, "gztar")),
    "mini gidaris": ("mini-imagenet", make_pickle_writer("miniImageNet_category_split_{}.pickle")),
    "mini json": ("mini-imagenet", write_json_lists),
    "tiered png": ("tiered-imagenet", make_tiered_writer("png")),
    "tiered bgr": ("tiered-imagenet", make_tiered_writer("bgr")),
    "tiered rfs": ("tiered-imagenet", make_tiered_writer("rfs")),
    "tiered ilsvrc": (
        "tiered-imagenet",
        combine_writers(
            make_file_writer("train/{label}/{index}.JPEG"),
            lambda root, _: write_file(root / "train/n00000001/0.JPEG", b""),
        ),
    ),
    "fc100 official": ("fc100", write_official_cifar),
    "fc100 metaoptnet zip": ("fc100", make_archive_writer(make_pickle_writer("FC100_{}.pickle"), "zip")),
    "cifar-fs rfs": ("cifar-fs", make_pickle_writer("{}.pickle")),
    "cifar-fs twice": (
        "cifar-fs",
        combine_writers(
            make_file_writer("cifar100/data/{label}/{index}.png"),
            make_file_writer("cifarfs/processed/{split}/{label}/{index}.png"),
        ),
    ),
    "cub with masks": (
        "cub",
        combine_writers(
            make_file_writer("CUB_200_2011/images/{label}/{index}.jpg"),
            make_file_writer("segmentations/{label}/{index}.png"),
        ),
    ),
    "cub hdf5": ("cub", write_hdf5),
    "dogs renamed": ("stanford-dogs", make_file_writer("Images/{id}-Maltês/{id}_{index}.jpg")),
    "dogs flat": ("stanford-dogs-dn4", make_file_writer("images/{id}_{index}.jpg")),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_loads_with_standard_split(layout, tmp_path):
    name, write = LAYOUTS[layout]
    write(tmp_path, name)
    dataset = load_dataset(name, tmp_path)
    for split_name in SPLITS:
        split = dataset.split(split_name)
        actual = [sorted(images[:, :, 0, 0].tolist()) for images in split.pixels.images.split(split.counts)]
        expected = [
            [make_pixels(label, index)[0, 0].tolist() for index in range(IMAGES_PER_CLASS)]
            for label in load_class_lists(name)[split_name]
        ]
        assert sorted(actual) == sorted(expected)
        assert split.classes[0].startswith(f"{split_name}-") or (list(split.classes), actual) == (
            load_class_lists(name)[split_name],
            expected,
        )
