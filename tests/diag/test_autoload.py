"""torch reads the variable once, so each case is a fresh process."""

import json
import sys

import pytest

from harness.diag import autoload
from tests.support.launch import TRAIN, environment, run, stand_in_torch_npu

PROGRAM = """
import json, sys
from harness.diag import autoload
asked = autoload.request(None)
assert not autoload.record(asked, 0)["torch_imported"]
import torch
print(json.dumps(autoload.record(asked, 0)))
"""


@pytest.mark.parametrize(
    ("value", "fields", "loaded"),
    [
        (None, "setting=unset raw=null raw_truncated=false effective=enabled", True),
        ("1", 'setting=1 raw="1" raw_truncated=false effective=enabled', True),
        ("0", 'setting=0 raw="0" raw_truncated=false effective=disabled', False),
        ("true", 'setting=invalid raw="true" raw_truncated=false effective=disabled', False),
    ],
)
def test_the_record_matches_what_torch_did(tmp_path, value, fields, loaded):
    env = environment(stand_in_torch_npu(tmp_path), **({} if value is None else {autoload.VARIABLE: value}))
    record = json.loads(run([sys.executable, "-c", PROGRAM], env=env).stdout)
    assert autoload.as_line(record) == (
        f"torch_backend_autoload {fields} torch_imported=true torch_npu_loaded={json.dumps(loaded)}"
    )
    assert record["backends"] == [{"name": "torch_npu", "entry_point": "torch_npu:_autoload", "loaded": loaded}]


@pytest.mark.parametrize(
    ("raw", "shown"),
    [("", 'raw="" raw_truncated=false'), ('"\n' + "x" * 63, 'raw="\\"\\n' + "x" * 62 + '" raw_truncated=true')],
)
def test_an_odd_value_stays_on_one_bounded_line(raw, shown):
    line = autoload.as_line(autoload.record(autoload.AutoloadRequest(raw), 0))
    assert f"setting=invalid {shown} effective=disabled" in line


def test_a_switch_that_comes_too_late_says_so():
    import torch  # noqa: F401

    assert autoload.request(False) == autoload.AutoloadRequest(None, too_late=True)
    assert autoload.request(True) == autoload.AutoloadRequest(None, too_late=False)


def test_a_broken_plug_in_is_named_with_the_switch(tmp_path):
    env = environment(stand_in_torch_npu(tmp_path, body="raise OSError('no libhccl')"))
    done = run([sys.executable, TRAIN, "model=tiny"], cwd=tmp_path, env=env, check=False)
    assert done.returncode == 2
    assert (
        done.stderr
        == "Error: A torch device plug-in failed to load: OSError('no libhccl'). Fix it, or set autoload=false.\n"
    )
