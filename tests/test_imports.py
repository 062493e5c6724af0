import gc
import sys
import weakref

import pytest

from harness.diag.scopes.meters import _all_tensors
from harness.imports import import_frozen


@pytest.fixture
def module(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path / "large_library.py"
    sys.modules.pop("large_library", None)
    gc.unfreeze()


class Model:
    def __init__(self):
        self.cycle = self


def test_only_a_first_import_freezes_so_a_later_job_frees_its_model(module):
    module.write_text("import gc\nhad_collector = [gc.isenabled()]\n")
    import_frozen("large_library")
    made = sys.modules["large_library"].had_collector
    assert made == [False]
    assert gc.isenabled()
    assert not any(each is made for each in gc.get_objects())

    reference = weakref.ref(model := Model())
    import_frozen("large_library")
    del model
    gc.collect()
    assert reference() is None


def test_the_collector_is_back_after_an_import_that_fails(module):
    module.write_text("raise OSError('no driver')\n")
    with pytest.raises(OSError, match="no driver"):
        import_frozen("large_library")
    assert gc.isenabled()


def test_a_search_for_tensors_does_not_freeze_the_job(module):
    module.write_text("")
    import_frozen("large_library")
    reference = weakref.ref(model := Model())
    _all_tensors()
    del model
    gc.collect()
    assert reference() is None
