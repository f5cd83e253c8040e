import itertools
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dist_ad.data.splits import assign_splits
from dist_ad.errors import UserError


def case(name, patient, split=None, image=None):
    return SimpleNamespace(name=name, patient=patient, split=split, image_digest=image or name)


def names(splits):
    return {split: sorted(c.name for c in cases) for split, cases in splits.items()}


@given(scans=st.lists(st.integers(1, 4), min_size=3, max_size=40))
def test_a_patient_is_in_one_split_whatever_the_order(scans):
    cases = [case(f"{patient}-{n}", str(patient)) for patient, count in enumerate(scans) for n in range(count)]
    splits = assign_splits(cases, 0.13, 0.12)
    assert all(splits.values()) and sum(map(len, splits.values())) == len(cases)
    for first, second in itertools.combinations(splits.values(), 2):
        assert not {c.patient for c in first} & {c.patient for c in second}
    assert names(assign_splits(cases[::-1], 0.13, 0.12)) == names(splits)


def test_a_held_out_patient_or_image_is_dropped_from_training(caplog):
    cases = [case("a", "1", "train"), case("b", "2", "train"), case("c", "3", "train", image="e")]
    cases += [case("d", "2", "val"), case("e", "4", "test"), case("f", "4", "val")]
    assert names(assign_splits(cases, 0.1, 0.1)) == {"train": ["a"], "val": ["d"], "test": ["e"]}
    assert "b is dropped from training: its patient" in caplog.text
    assert "c is dropped from training: its image" in caplog.text


def test_validation_never_comes_from_the_test_set():
    splits = assign_splits([case("a", "1", "train"), case("b", "2", "train"), case("c", "3", "test")], 0.1, 0.1)
    assert names(splits)["test"] == ["c"] and len(splits["val"]) == len(splits["train"]) == 1


def test_pinned_patients_stay_and_new_ones_fill_the_splits_up():
    cases = [case(name, name) for name in "abcdefgh"]
    pinned = {"a": "val", "b": "test", "c": "test"} | dict.fromkeys("defg", "train")
    expected = {"train": list("defg"), "val": ["a", "h"], "test": ["b", "c"]}
    assert names(assign_splits(cases, 0.25, 0.25, pinned=pinned)) == expected


def test_too_few_patients():
    with pytest.raises(UserError, match="too few"):
        assign_splits([case("a", "1"), case("b", "1"), case("c", "2")], 0.1, 0.1)
