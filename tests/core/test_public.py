"""What every public function does, whatever its job."""

import inspect
import pickle
import re
from pathlib import Path

import pytest

import weightsmith as ws
from weightsmith.core import limits


def test_what_the_system_refuses_leaves_a_public_function_as_our_own_error(monkeypatch):
    def refuse(self):
        raise PermissionError(13, "Permission denied", "m.wsz")

    monkeypatch.setattr("weightsmith.storage.locations.local_path", refuse)
    with pytest.raises(ws.WeightsmithError, match=r"m\.wsz cannot be used: Permission denied"):
        ws.open("m.wsz")


def test_a_public_function_can_be_sent_to_another_process_and_shows_its_signature():
    assert pickle.loads(pickle.dumps(ws.pack)) is ws.pack
    assert "bits" in inspect.signature(ws.pack).parameters


def test_the_page_that_the_limits_cite_lists_them():
    page = Path(__file__).parents[2] / re.search(r"docs/\S+\.md", limits.__doc__)[0]
    assert f"{limits.MAX_TENSORS:,}" in page.read_text()
