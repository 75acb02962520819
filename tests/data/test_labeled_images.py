"""Reading of class directories, archives and CSV lists."""

import shutil
import unicodedata

import pytest

import ppl_meta as pm
from ppl_meta.data.labeled_images import read_labeled_images
from tests.data.image_files import CLASS_NAMES, SMOOTH_IMAGE, load_fingerprint
from tests.helpers import write_class_directories


def list_csv_rows(image_directory):
    return [
        (str(path.relative_to(image_directory.parent)), path.parent.name)
        for path in sorted(image_directory.glob("*/*"))
    ]


def test_directories_archives_and_csv_lists_have_equal_fingerprints(image_directory, tmp_path):
    expected, rows = load_fingerprint(image_directory), list_csv_rows(image_directory)
    (tmp_path / "plain.csv").write_text(
        "file,label\n" + "".join(f"{file},{label}\n" for file, label in rows), "utf-8"
    )
    lines = [
        "My images;;",
        " Label ;Notes;File Name",
        ";;",
        *(f"{label} ;x;{file}".replace("/", "\\") for file, label in rows[::-1]),
        "",
    ]
    (tmp_path / "sheet.CSV").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    assert load_fingerprint(tmp_path / "plain.csv") == load_fingerprint(tmp_path / "sheet.CSV") == expected

    (image_directory / CLASS_NAMES[-1]).rename(
        image_directory / unicodedata.normalize("NFD", CLASS_NAMES[-1])
    )
    for system_file in (
        ".DS_Store",
        "class a/Thumbs.db",
        "class a/._0.png",
        "__MACOSX/class a/0.png",
        "class b/notes.txt",
    ):
        (image_directory / system_file).parent.mkdir(parents=True, exist_ok=True)
        (image_directory / system_file).write_text("clutter")
    (image_directory / "class b" / "BMW").write_text("BMW starts as a bitmap does")
    SMOOTH_IMAGE.save(image_directory / "class b" / "0.NEF", "tiff")
    (image_directory / "class b" / "1.png").rename(image_directory / "class b" / "1")
    (image_directory / "class b" / "2.png").rename(image_directory / "class b" / "2.jpg_large")
    (image_directory / "class c").rename(image_directory / "class c ")
    assert load_fingerprint(image_directory) == expected
    for kind in ("zip", "gztar"):
        assert (
            load_fingerprint(
                shutil.make_archive(str(tmp_path / "packed"), kind, tmp_path, image_directory.name)
            )
            == expected
        )


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (lambda image_directory: (image_directory / "empty").mkdir(), "empty has no images"),
        (
            lambda image_directory: write_class_directories(image_directory, ["Class A"]),
            "both the labels 'class a' and 'Class A'",
        ),
        (
            lambda image_directory: SMOOTH_IMAGE.save(image_directory / "loose.png"),
            "loose.png is not in a class directory",
        ),
        (
            lambda image_directory: (image_directory / "class a" / "loop").symlink_to(image_directory),
            "link to a directory that contains it",
        ),
        (
            lambda image_directory: [shutil.rmtree(image_directory / name) for name in CLASS_NAMES[3:]],
            "3 classes are too few",
        ),
    ],
)
def test_invalid_directory_raises(image_directory, modify, message):
    modify(image_directory)
    with pytest.raises(pm.InputError, match=message):
        pm.load_dataset(path=image_directory)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"a.png,cat\n", "needs a header row"),
        (b"file,label\na.png,\n", "line 2: the label is empty"),
        (b"file,label\na.png,cat\na.png,dog\n", "line 3: a.png is listed before"),
        (b"file,label\na.png,cat, black\n", "more cells than columns"),
        (b"file,label\na.png,cat\nb.png,Cat\n", "both the labels 'cat' and 'Cat'"),
        (b"file,label\na.png,1\nb.png,1.0\n", "both the labels '1.0' and '1'"),
        (b"file;label\na.png;7,00\nb.png;007\n", "both the labels '7,00' and '007'"),
        (b"file,label\na.png,cat\nb.png,#N/A\n", "line 3: the label '#N/A' marks a missing value"),
        (b"file;label\na.png;1,200\nb.png;1200\n", "both the labels '1200' and '1,200'"),
        (b"file,label\na.png,#DIV/0!\n", "marks a missing value"),
        (b"file,label\na.png,NaN\n", "marks a missing value"),
        (b'file,label\na.png,"cat\nb.png,dog\n', "line 2: a quote is not closed"),
        (b'file,label,note\na.png,cat,"big\nb.png,dog,5 ft 2"\n', "line 2: a quote is not closed"),
        pytest.param(b'file,label\na.png,"cat\n' + b"b.png,dog\n" * 20_000, "line 2: .*quote", id="long"),
        (b"file,label,split\na.png,cat,dev\n", "'dev' is not train"),
        (b"file,label\na.png,caf\xe9\n", "not UTF-8"),
    ],
)
def test_invalid_csv_list_raises_with_line_number(tmp_path, text, message):
    (tmp_path / "list.csv").write_bytes(text)
    with pytest.raises(pm.InputError, match=message):
        pm.load_dataset(path=tmp_path / "list.csv")


def test_unusual_but_distinct_labels_are_accepted(tmp_path):
    labels = [
        "a",
        "A",
        "1.1",
        "1.10",
        "0",
        "10",
        "1",
        "1,000",
        "-1",
        "None",
        "Na",
        "#1",
        "?",
        "...",
        "black, white",
    ]
    rows = [f'{index}.png,"{label}" ,"two,\nlines"\n' for index, label in enumerate(labels)]
    (tmp_path / "list.csv").write_text('"file","label","note"\n' + "".join(rows))
    assert sorted(item.label for item in read_labeled_images(tmp_path / "list.csv")) == sorted(labels)
