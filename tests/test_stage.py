from dataclasses import field
from pathlib import Path
from types import SimpleNamespace

import pytest

from dist_ad.config.training import Training
from dist_ad.errors import UserError
from dist_ad.stage import Stage


class Base(Stage):
    name = "mine"
    training: Training
    file: Path | None = None
    words: frozenset[str] = frozenset()
    shown: int = field(default=0, compare=False)

    def run(self, context):
        pass


class Derived(Base):
    version = 3
    width: int = 1


TRAINING = Training(epochs=1, batch_size=2, learning_rate=1)


def key(kind=Derived, training=TRAINING, **settings):
    return kind(training=training, **settings).key({})


def test_every_field_is_in_the_key_unless_it_is_marked():
    assert key(width=2) != key() != key(training=TRAINING.model_copy(update={"epochs": 2}))
    assert key(shown=5) == key() == key(training=TRAINING.model_copy(update={"micro_batch_size": 1}))
    assert key(words=frozenset("cab"))["settings"]["words"] == ["a", "b", "c"]


def test_a_file_counts_by_its_content(tmp_path):
    for name, text in (("a", "same"), ("b", "same"), ("c", "other")):
        (tmp_path / name).write_text(text)
    assert key(file=tmp_path / "a") == key(file=tmp_path / "b") != key(file=tmp_path / "c")
    with pytest.raises(UserError, match="file: there is no file"):
        key(file=tmp_path / "d")


def test_a_base_classs_version_counts_where_a_stage_has_its_own(monkeypatch):
    before = key()
    monkeypatch.setattr(Base, "version", 2, raising=False)
    assert key() != before


def test_a_value_without_an_annotation_is_a_setting_too():
    class Loose(Derived):
        width, noise = 5, 0.1

    assert (Loose(training=TRAINING).width, key(Loose)["settings"]["noise"]) == (5, 0.1)
    assert Loose.of(SimpleNamespace(training=TRAINING, noise=0.9, name="other")).noise == 0.9
