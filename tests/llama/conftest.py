import numpy as np
import pytest

from tests.formats.llama_cpp import TEXT
from tests.llama.models import make_gguf


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    words = np.random.default_rng(0).choice(TEXT.split(" "), 4000)
    (path := tmp_path_factory.mktemp("text") / "text.txt").write_text(" ".join(words))
    return path


@pytest.fixture
def floats(tmp_path):
    return make_gguf(tmp_path / "model.gguf")
