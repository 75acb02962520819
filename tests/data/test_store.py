"""The disk cache of decoded images."""

from PIL import Image

import ppl_meta as pm
from tests.data.image_files import load_fingerprint


def test_cache_is_reused_until_a_file_changes(image_directory, monkeypatch):
    before = pm.load_dataset(path=image_directory)
    stored, name = before.fingerprint, before.test.classes[0]
    with monkeypatch.context() as patch:
        patch.delattr("ppl_meta.data.store.decode_into_array")
        assert load_fingerprint(image_directory) == stored
    Image.new("RGB", (16, 16), "red").save(image_directory / name / "0.png")
    after = pm.load_dataset(path=image_directory)
    assert (
        after.test.images([0])[0, :, 0, 0].tolist() == [1, 0, 0]
        and after.fingerprint["train"] == stored["train"]
    )
