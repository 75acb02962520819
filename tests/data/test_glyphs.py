"""The built-in glyphs data set."""

from ppl_meta import load_dataset


def test_splits_are_deterministic_and_have_no_homoglyphs():
    glyphs = load_dataset("glyphs")
    names = [name for split in (glyphs.train, glyphs.val, glyphs.test) for name in split.classes]
    assert len(names) == len(set(names)) > 300
    assert len({"A", "Α", "А"} & set(names)) == 1  # Latin, Greek and Cyrillic
    assert load_dataset("glyphs").fingerprint == glyphs.fingerprint
