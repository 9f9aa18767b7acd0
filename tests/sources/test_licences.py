import shutil

import gguf
import pytest
from huggingface_hub import ModelCard
from peft import LoraConfig, get_peft_model

import weightsmith as ws
from tests.formats.llama_cpp import make_model
from weightsmith.sources.companions import is_licence


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("made")
    model = get_peft_model(make_model(folder / "base", "llama"), LoraConfig(target_modules=["q_proj"]))
    model.save_pretrained(folder / "lora")
    return folder


@pytest.fixture
def pair(made, tmp_path):
    """Gives the folders of a base and its adapter, each with further files."""

    def make(*files):
        for name, own in zip(("base", "lora"), files, strict=True):
            shutil.copytree(made / name, tmp_path / name)
            for path, text in own.items():
                (tmp_path / name / path).parent.mkdir(exist_ok=True)
                (tmp_path / name / path).write_text(text)
        return tmp_path / "base", tmp_path / "lora"

    return make


def card(licence, **more):
    lines = "".join(f"license_{key}: {value}\n" for key, value in more.items())
    return {"README.md": f"---\nlicense: {licence}\n{lines}---\nIts scores"}


def release(source, adapter=None):
    folder = source.with_name(f"{source.name}-release")
    report = ws.quantize(source, f"{folder}/", adapter=adapter, precision="q8_0", no_calibration=True)
    return report, folder, ModelCard.load(folder / "README.md")


def terms_in(folder):
    return {x.name: x.read_text() for x in folder.iterdir() if "LICENSE" in x.name or "NOTICE" in x.name}


def test_the_licences_of_an_adapter_and_its_base_both_reach_every_result(pair, tmp_path):
    base, lora = pair(*(card(x) | {"LICENSE": x, "NOTICE": "Same"} for x in ("apache-2.0", "cc-by-nc-4.0")))
    expected = {"LICENSE": "apache-2.0", "adapter-LICENSE": "cc-by-nc-4.0", "NOTICE": "Same"}
    ws.convert(base, f"{tmp_path}/merged/", adapter=lora)
    ws.quantize(tmp_path / "merged", f"{tmp_path}/mlx/", format="mlx", no_calibration=True)
    for folder in (tmp_path / "merged", tmp_path / "mlx"):
        written = ModelCard.load(folder / "README.md")
        assert (written.data.license, written.text) == (["apache-2.0", "cc-by-nc-4.0"], "")
        assert terms_in(folder) == expected
    for report, folder, written in (release(base, lora), release(tmp_path / "merged")):
        assert (written.data.license, written.data.license_name) == ("other", "apache-2.0-and-cc-by-nc-4.0")
        fields = gguf.GGUFReader(folder / report.sizes[0].files[0]).fields
        assert fields["general.license"].contents() == "apache-2.0,cc-by-nc-4.0"
        assert terms_in(folder) == expected
        assert "--include=adapter-LICENSE" in report.upload


@pytest.mark.parametrize(
    ("base", "lora", "name"),
    [
        ({"LICENSE": "Research only"}, card("mit"), "other-and-mit"),
        (card("apache-2.0"), {"LICENSES/NC.txt": "Not for sale"}, "apache-2.0-and-other"),
        (card("other"), card("mit"), "other-and-mit"),
        (card("other", name="许可"), card("mit"), "other-and-mit"),
        (card("llama3"), card("other", name='"x\\x92s"'), "llama3-and-x-s"),
        (card("mit", link="https://a.b"), card("MIT"), None),
        (card("mit") | {"LICENSE": "MIT"}, {"LICENSE.txt": "MIT", "NOTICE": "Thanks"}, None),
    ],
)
def test_one_licence_never_passes_for_both(pair, base, lora, name):
    report, _, written = release(*pair(base, lora))
    assert (written.data.license, written.data.license_name) == ("other" if name else "mit", name)
    assert any("different licences" in each for each in report.notes) == bool(name)


def test_licences_of_their_own_keep_their_names_and_links(pair, tmp_path):
    own = card("other", name="Ours, v2", link="https://a.b/x,y")
    base, lora = pair(own, card("other", name="theirs", link="https://c.d/e f>"))
    ws.convert(base, f"{tmp_path}/merged/", adapter=lora)
    cards = [
        ModelCard.load(tmp_path / "merged/README.md"),
        release(base, lora)[2],
        release(tmp_path / "merged")[2],
    ]
    for each in cards:
        assert (each.data.license_name, each.data.license_link) == ("ours-v2-and-theirs", "https://a.b/x,y")
    assert all("<https://a.b/x,y>, <https://c.d/e%20f%3E>." in each.text for each in cards[1:])


def test_a_licence_that_only_the_card_gives_outlives_the_card(pair, tmp_path):
    base, lora = pair(card("cc-by-nc-4.0"), {})
    ws.convert(base, f"{tmp_path}/merged/", adapter=lora)
    ws.quantize(base, f"{tmp_path}/mlx/", format="mlx", no_calibration=True)
    for name in ("merged", "mlx"):
        assert (tmp_path / name / "README.md").read_text() == "---\nlicense: cc-by-nc-4.0\n---\n"


def test_the_terms_of_a_model_that_is_replaced_are_pointed_out(pair, tmp_path):
    base, lora = pair({}, {"LICENSE": "own"})
    ws.convert(base, f"{tmp_path}/out/", adapter=lora)
    notes = ws.convert(base, f"{tmp_path}/out/", force=True).notes
    assert any("another model's licence: adapter-LICENSE." in each for each in notes)


def test_an_adapter_by_itself_keeps_its_licence(pair, tmp_path):
    base, lora = pair(card("llama3"), card("mit"))
    ws.convert(lora, tmp_path / "lora.gguf", base=base)
    assert gguf.GGUFReader(tmp_path / "lora.gguf").fields["general.license"].contents() == "mit"


def test_a_second_adapter_leaves_the_terms_of_the_first(pair, tmp_path):
    base, lora = pair({"LICENSE": "base"}, {"LICENSE": "first"})
    ws.convert(base, f"{tmp_path}/merged/", adapter=lora)
    (lora / "LICENSE").write_text("second")
    _, folder, _ = release(tmp_path / "merged", lora)
    assert terms_in(folder) == {"LICENSE": "base", "adapter-LICENSE": "first", "adapter-2-LICENSE": "second"}


def test_terms_at_the_top_cover_weights_in_a_subfolder(pair):
    base, lora = pair(card("llama3") | {"LICENSES/a.txt": "base"}, card("mit") | {"LICENSE": "own"})
    for folder, pattern in ((base, "model.*"), (lora, "adapter_*")):
        (folder / "final").mkdir()
        for path in list(folder.glob(pattern)):
            path.rename(folder / "final" / path.name)
    _, folder, written = release(base, lora)
    assert written.data.license_name == "llama3-and-mit"
    assert terms_in(folder) == {"LICENSES-a.txt": "base", "adapter-LICENSE": "own"}


def test_a_licence_that_links_elsewhere_is_named(pair, tmp_path):
    base, _ = pair({}, {})
    (tmp_path / "other.txt").write_text("Anything")
    (base / "LICENSE").symlink_to("../other.txt")
    report, folder, _ = release(base)
    assert terms_in(folder) == {}
    assert "Left behind, as links that lead out of the folder: LICENSE." in report.notes


def test_only_terms_count_as_licences():
    terms = "LICENSE licence.md COPYING.LESSER LICENSE-APACHE-2.0.txt MODEL_LICENSE Notice use_policy.md"
    assert all(
        map(
            is_licence,
            [*terms.split(), "third_party_notices.txt", "Our LICENSE AGREEMENT", "LICENSES/CC-BY-4.0.txt"],
        )
    )
    private = "drivers_license_train.jsonl gurobi_license.lic license_key.txt LICENSE_KEY license_plates.txt"
    assert not any(map(is_licence, [*private.split(), "customer_notices.csv", "LICENSE.json", "LICENSE.KEY"]))
