import contextlib
import random
import zipfile

import numpy as np
import pytest
import torch

import weightsmith as ws
from tests.formats.test_pytorch_tensors import tarred
from tests.formats.torch_files import TENSOR, joined, rezip, save, with_pickle
from weightsmith.core.blob import BytesBlob
from weightsmith.core.errors import InputError, WeightsmithError
from weightsmith.core.strided import transpose
from weightsmith.formats import npy, npz, pytorch
from weightsmith.formats.pytorch import unpickler

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

DOUBLE = b"2\x86"  # a pair of what is on the stack
ROUNDS = 600


class OneFile:
    """As much of a tree as a reader needs."""

    def __init__(self, data):
        self._blob = BytesBlob("file", data)

    def blob(self, path):
        return self._blob


def exercise(reader, data):
    """Recognise, read and rewrite. Any error but our own fails the test."""
    tree = OneFile(data)
    with contextlib.suppress(WeightsmithError):
        reader.recognises(data[:512], tree.blob("file"))
        model = reader.read(tree, "file")
        for tensor in model.checkpoint.values():
            tensor.numpy() if tensor.size < 1 << 16 else tensor.read(tensor.size - 9, tensor.size)
        changes = {
            name: transpose(tensor, model.stored_axes.get(name, range(tensor.ndim)))
            for name, tensor in model.checkpoint.distinct().items()
            if name not in model.fixed
        }
        joined(model.rewrite(changes, "file", exposed=len(data) % 2 == 0)["file"])


def mutations(data, seed=0):
    chance = random.Random(seed)
    for _ in range(ROUNDS):
        mutant = bytearray(data)
        for _ in range(chance.choice((1, 1, 2, 4))):
            at, source = chance.randrange(len(mutant)), chance.randrange(len(mutant))
            match chance.randrange(8):
                case 0:
                    del mutant[at : at + chance.randint(1, 8)]
                case 1:
                    mutant[at:at] = mutant[source : source + chance.randint(1, 12)]
                case 2:
                    mutant[at : at + 4] = b"\xff" * 4
                case 3 | 4:
                    mutant[at] = chance.choice((0, 1, 2, 3, mutant[source]))
                case _:
                    mutant[at] ^= 1 << chance.randrange(8)
        yield bytes(mutant)


def samples():
    matrix = torch.arange(1.0, 9).reshape(2, 4)
    module = torch.nn.Module()
    module.weight = torch.nn.Parameter(matrix)
    return {
        "views": {"a": matrix.t(), (1, 2): [matrix[0].to(torch.uint16), matrix.cfloat().conj()], "m": module},
        "sparse": [matrix.to_sparse(), matrix.to_sparse_bsr((1, 2))],
        "quantised": [
            torch.quantize_per_tensor(matrix, 0.1, 1, torch.qint8),
            torch.quantize_per_channel(matrix, matrix[:, 0], matrix[:, 1], 0, torch.quint4x2),
        ],
        "numpy": {np.int8(1): np.ones((2, 3), "f4", order="F"), "o": np.array([None, 1])},
    }


@pytest.mark.parametrize("kind", ["views", "sparse", "quantised", "numpy"])
def test_a_mutated_pickle_raises_only_our_errors(tmp_path, kind):
    """In a zip file with no CRCs, which would catch each mutation first."""
    path = save(samples()[kind], tmp_path / "a.pt")
    archive = zipfile.ZipFile(path)
    pickle, data = archive.read("a/data.pkl"), path.read_bytes()
    for member in archive.infolist():
        data = data.replace(member.CRC.to_bytes(4, "little"), bytes(4))
    for mutant in mutations(pickle):
        exercise(pytorch, data.replace(pickle, mutant[: len(pickle)].ljust(len(pickle), b".")))


@pytest.mark.parametrize("layout", ["zip", "deflated", "legacy", "tar"])
def test_a_mutated_file_raises_only_our_errors(tmp_path, layout):
    path = tmp_path / "a.pt"
    tarred(path) if layout == "tar" else save({"w": torch.ones(2, 3).t()}, path, layout)
    for mutant in mutations(path.read_bytes()):
        exercise(pytorch, mutant)


@pytest.mark.parametrize("write", [np.save, np.savez, np.savez_compressed])
@pytest.mark.parametrize("array", [np.ones((2, 3), ">f4", order="F"), np.array({"w": np.ones(2)})])
def test_a_mutated_numpy_file_raises_only_our_errors(tmp_path, write, array):
    with open(tmp_path / "a", "wb") as file:
        write(file, array)
    for mutant in mutations((tmp_path / "a").read_bytes()):
        exercise(npy if write is np.save else npz, mutant)


@pytest.mark.parametrize("layout", ["zip", "legacy"])
def test_a_file_cut_anywhere_is_said_to_be_truncated(tmp_path, layout):
    data = save({"w": torch.ones(30)}, tmp_path / "a.pt", layout).read_bytes()
    for size in range(15, len(data), 7):
        (tmp_path / "a.pt").write_bytes(data[:size])
        with pytest.raises(InputError, match="truncated"):
            ws.load(tmp_path / "a.pt")


@pytest.mark.parametrize("old", [np.float32(7).tobytes(), b"weight"])
def test_a_changed_byte_fails_the_crc(tmp_path, old):
    path = save({"weight": torch.full((3, 2), 7.0).t()}, tmp_path / "a.pt")
    path.write_bytes(path.read_bytes().replace(old, b"x" + old[1:], 1))
    with pytest.raises(InputError, match="CRC"):
        ws.load(path)


@pytest.mark.parametrize("part", [slice(5, 9), slice(None, 9), slice(1, None, 2)])
@pytest.mark.parametrize("size", [20, 3_000_000])
def test_a_changed_byte_in_a_view_of_a_larger_storage_fails_the_crc(tmp_path, part, size):
    view = torch.arange(size, dtype=torch.float32)[part]
    path = save({"weight": view}, tmp_path / "a.pt")
    np.testing.assert_array_equal(ws.load(path)["weight"], view)
    old = np.float32([7, 8]).tobytes()
    path.write_bytes(path.read_bytes().replace(old, b"x" + old[1:], 1))
    with pytest.raises(InputError, match="CRC"):
        ws.load(path)


def test_a_missing_storage_is_named(tmp_path):
    path = rezip(save(torch.ones(2), tmp_path / "a.pt"), lambda n, data: None if "/data/" in n else (n, data))
    with pytest.raises(InputError, match="storage '0' is missing"):
        ws.open(path)


@pytest.mark.parametrize(
    ("pickle", "cause"),
    [
        (TENSOR + DOUBLE * 80, "tensor count"),
        (TENSOR + b"\x85" * 100_000, "nesting depth"),
        (b"}V" + b"k" * 9_000 + b"\n" + TENSOR + b"s" + DOUBLE * 15, "length of names"),
        (b"(](" + b"N" * 9_000 + b"tq\0" + b"Nh\0R" * 9_000 + b"l", "shared objects"),
        (b"\x8e" + (1 << 62).to_bytes(8, "little"), "truncated"),
    ],
    ids=["paths", "depth", "names", "references", "length"],
)
def test_a_pickle_bomb_is_refused(tmp_path, pickle, cause):
    with pytest.raises(InputError, match=cause):
        ws.open(with_pickle(tmp_path / "a.pt", pickle + b"."))


@pytest.mark.parametrize(
    "pickle",
    [
        b"(" + TENSOR + b"]" + DOUBLE * 80 + b"t",
        b"]q\0(" + TENSOR + b"h\0e",
        b"(" + TENSOR + b"r\xff\xff\xff\xfft",
        b"(" + TENSOR + b"})" + DOUBLE * 80 + b"Nst",
    ],
    ids=["paths with no tensor", "cycle", "memo index", "key too costly to hash"],
)
def test_a_pickle_that_only_looks_costly_reads(tmp_path, pickle):
    assert ws.load(with_pickle(tmp_path / "a.pt", pickle + b"."))["0"].tolist() == [1, 2]


def test_a_pickle_of_too_many_instructions_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(unpickler, "MAX_INSTRUCTIONS", 100)
    with pytest.raises(InputError, match="100 instructions"):
        ws.open(with_pickle(tmp_path / "a.pt", b"N" * 101 + b"."))


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(1).expand(1 << 20, 1 << 20),
        lambda: torch.sparse_coo_tensor([[0], [0]], [1.0], (1 << 20, 1 << 20)),
        lambda: [torch.ones(1).expand(1 << 27)] * 100,
    ],
    ids=["zero strides", "sparse", "ties"],
)
def test_a_small_file_that_claims_much_data_is_refused(tmp_path, make):
    with pytest.raises(InputError, match="when expanded"):
        ws.open(save(make(), tmp_path / "a.pt"))
