"""`after_import` acts when a module is imported, and leaves no trace on it."""

import importlib
import importlib.util
import sys
from importlib.machinery import SourceFileLoader

import pytest

from shardwright import imports


@pytest.fixture
def package(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr(imports._finder, "actions", {})
    (tmp_path / "orchard").mkdir()
    (tmp_path / "orchard/__init__.py").write_text("from .tree import fruit")
    (tmp_path / "orchard/tree.py").write_text("fruit = 'apple'")
    yield "orchard"
    del sys.modules["orchard"], sys.modules["orchard.tree"]


def test_the_importer_sees_what_the_action_did(package):
    imports.after_import("orchard.tree", lambda tree: setattr(tree, "fruit", "pear"))
    assert package not in sys.modules
    orchard = importlib.import_module(package)
    assert orchard.fruit == "pear"
    assert type(orchard.tree.__loader__) is type(orchard.tree.__spec__.loader) is SourceFileLoader


def test_asking_whether_it_is_installed_does_not_use_up_the_action(package):
    seen = []
    imports.after_import(package, seen.append)
    assert "fruit" in importlib.util.find_spec(package).loader.get_source(package) and not seen
    assert [importlib.import_module(package)] == seen


def test_a_module_that_is_there_already_is_acted_on_at_once(package):
    orchard, seen = importlib.import_module(package), []
    imports.after_import(package, seen.append)
    assert seen == [orchard]
