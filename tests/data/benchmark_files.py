"""Writers of small copies of the benchmarks, in each supported layout."""

import hashlib
import io
import json
import pickle
import shutil
from collections import defaultdict
from importlib import resources

import h5py
import numpy as np
from PIL import Image

SPLITS = ("train", "val", "test")
IMAGES_PER_CLASS = 2


def load_class_lists(name):
    return json.loads((resources.files("ppl_meta.data") / "splits" / f"{name}.json").read_text())


def make_pixels(label, index):
    """Return a uniform image whose colour identifies `label` and `index`."""
    red, green = hashlib.md5(label.encode()).digest()[:2]
    return np.full((32, 32, 3), (red, green, 100 * index), np.uint8)


def encode_png(array):
    buffer = io.BytesIO()
    Image.fromarray(array).save(buffer, "png")
    return buffer.getvalue()


def list_examples(name, split):
    return [(label, index) for label in load_class_lists(name)[split] for index in range(IMAGES_PER_CLASS)]


def stack_pixels(pairs):
    return np.stack([make_pixels(*pair) for pair in pairs])


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else pickle.dumps(content, protocol=2))


def make_file_writer(template):
    def write_layout(root, name):
        for split in SPLITS:
            for label, index in list_examples(name, split):
                path = template.format(
                    split=split, label=label, id=label[:9], index=index, half=("train", "val")[index]
                )
                write_file(root / path, encode_png(make_pixels(label, index)))

    return write_layout


def write_ren_cache(root, name):
    for split in SPLITS:
        pairs, rows = list_examples(name, split)[::-1], defaultdict(list)
        for row, (label, _) in enumerate(pairs):
            rows[label].append(np.int64(row))
        write_file(
            root / f"mini-imagenet-cache-{split.replace('val', 'validation')}.pkl",
            {"image_data": stack_pixels(pairs), "class_dict": rows},
        )


def make_pickle_writer(template):
    def write_layout(root, name):
        for split in SPLITS:
            pairs = list_examples(name, split)
            content = {
                "data": stack_pixels(pairs),
                "labels": [3 * (row // IMAGES_PER_CLASS) for row in range(len(pairs))],
            }
            write_file(
                root
                / template.format(
                    split if "category" not in template or split != "train" else "train_phase_train"
                ),
                content,
            )
        write_file(
            root / "miniImageNet_category_split_train_phase_val.pickle",
            b"more images of the training classes",
        )

    return write_layout


def write_json_lists(root, name):
    make_file_writer("elsewhere/{label}/{index}.jpg")(root, name)
    for split, file in zip(SPLITS, ("base", "val", "novel"), strict=True):
        names = [
            str(root / "elsewhere" / label / f"{index}.jpg") for label, index in list_examples(name, split)
        ]
        write_file(root / f"{file}.json", json.dumps({"image_names": names}).encode())
    write_file(root / "elsewhere" / load_class_lists(name)["test"][0] / "unlisted.jpg", b"")


def make_tiered_writer(variant):
    def write_layout(root, name):
        for split in SPLITS:
            pairs = list_examples(name, split)
            numbers = np.arange(len(pairs), dtype=np.int32) // IMAGES_PER_CLASS
            labels = (
                {"labels": numbers}
                if variant == "rfs"
                else {"label_specific": numbers, "label_specific_str": load_class_lists(name)[split]}
            )
            write_file(root / f"{split}_labels.pkl", labels)
            if variant == "png":
                write_file(
                    root / f"{split}_images_png.pkl",
                    [np.frombuffer(encode_png(make_pixels(*pair)), np.uint8)[:, None] for pair in pairs],
                )
            else:
                np.savez(
                    root / f"{split}_images.npz",
                    images=stack_pixels(pairs)[..., :: 1 if variant == "rfs" else -1],
                )

    return write_layout


def write_official_cifar(root, name):
    names = sorted(label for split in SPLITS for label in load_class_lists(name)[split])
    write_file(root / "cifar-100-python" / "meta", {b"fine_label_names": names})
    for index, file_name in enumerate(("train", "test")):
        data = stack_pixels([(label, index) for label in names]).transpose(0, 3, 1, 2).reshape(100, -1)
        write_file(root / "cifar-100-python" / file_name, {"data": data, "fine_labels": list(range(100))})


def write_hdf5(root, name):
    for split in SPLITS:
        with h5py.File(root / f"{split}_data.hdf5", "w") as file:
            for label in load_class_lists(name)[split]:
                dataset = file.create_dataset(
                    f"datasets/{label}", (IMAGES_PER_CLASS,), h5py.vlen_dtype(np.uint8)
                )
                for index in range(IMAGES_PER_CLASS):
                    dataset[index] = np.frombuffer(encode_png(make_pixels(label, index)), np.uint8)


def combine_writers(*writers):
    return lambda root, name: [write(root, name) for write in writers]


def make_archive_writer(write, kind):
    def write_archive(root, name):
        write(root / "loose", name)
        shutil.make_archive(str(root / "copy"), kind, root / "loose")
        shutil.rmtree(root / "loose")

    return write_archive
