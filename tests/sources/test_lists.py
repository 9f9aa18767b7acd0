import pytest

import weightsmith as ws
from weightsmith.core.blob import BytesBlob
from weightsmith.core.errors import InputError
from weightsmith.sources.lists import read_list


def paths(data, folder):
    entries = read_list(BytesBlob("list.csv", data), str(folder))
    return [entry.location and folder / entry.location for entry in entries]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "gbk"])
@pytest.mark.parametrize("delimiter", ",;\t")
def test_any_encoding_and_delimiter_reads_the_same(tmp_path, encoding, delimiter):
    (tmp_path / "梯度.pt").touch()
    text = "Gradients, by name|\r\n|\r\nround| NAME \r\n1|梯度.pt\r\n\r\n|\r\n2|runs\\b.pt\r\n"
    data = text.replace("|", delimiter).encode(encoding)
    assert paths(data, tmp_path) == [tmp_path / "梯度.pt", tmp_path / "runs/b.pt"]


@pytest.mark.parametrize(
    ("data", "name"),
    [
        (b"name\ra.pt\r", "a.pt"),
        (b"sep=;\nid;Name\n1;a.pt", "a.pt"),
        (b'name\n"a,b.pt"\n', "a,b.pt"),
        (b"name\na,b.pt\n", "a,b.pt"),
        (b"name\na.pt,\n", "a.pt"),
        (b'name\n"""a b.pt"""\n', "a b.pt"),
        (b"name\n.\\a.pt\nname\n\x1a", "a.pt"),
        (b"size, in MB;name\n1,5;a.pt", "a.pt"),
        ("name\n£5.pt".encode(), "£5.pt"),
        ("name\nmodèle.pt".encode("cp1252"), "modèle.pt"),
        ("name\nmode\u0300le.pt".encode(), "modèle.pt"),
        ("name\n重み.pt".encode("cp932"), "重み.pt"),
    ],
)
def test_a_path_is_found_however_the_list_was_saved(tmp_path, data, name):
    (tmp_path / name).touch()
    assert paths(data, tmp_path) == [tmp_path / name]


def test_a_missing_path_names_the_code_page_that_was_assumed(tmp_path):
    (tmp_path / "list.csv").write_bytes("name\n梯度.pt".encode("gbk"))
    (failure,) = ws.run_batch("inspect", tmp_path / "list.csv").failures
    assert "梯度.pt does not exist" in failure.error
    assert "read as gb18030. If the name is garbled, save the list as UTF-8" in failure.error


def test_absolute_paths_stay_and_a_nameless_row_is_kept_apart(tmp_path):
    data = f"id,name\n1,{tmp_path / 'a.pt'}\n2\n".encode()
    assert paths(data, tmp_path / "lists") == [tmp_path / "a.pt", ""]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "no `name` column"),
        (b"path\na.pt", "no `name` column"),
        (bytes(range(256)), "not text"),
        ("name\na.pt".encode("utf-16-le"), "not text"),
        (b'name\n"' + bytes(1 << 18), "Line 2 .* is not CSV"),
        (b"name,Name\na,b", "more than one"),
        (b"PK\x03\x04", "workbook"),
    ],
)
def test_what_is_no_list_is_explained(tmp_path, data, cause):
    with pytest.raises(InputError, match=cause):
        paths(data, tmp_path)
