import json

import numpy as np
import onnx
import pytest
import transformers
from onnx import TensorProto
from PIL import Image

import weightsmith as ws
from tests.onnx.building import Builder
from tests.onnx.precision.models import residual_network
from weightsmith.core.errors import InputError, UsageError
from weightsmith.onnx.runtime.samples import Samples
from weightsmith.onnx.runtime.sessions import Session
from weightsmith.sources.inputs import Inputs
from weightsmith.sources.source import open_source


@pytest.fixture
def photos(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    rng = np.random.default_rng(0)
    for number, size in enumerate([(50, 40), (41, 67), (64, 64), (90, 45)] * 2):
        smooth = Image.fromarray(rng.integers(256, size=(5, 5, 3), dtype=np.uint8)).resize(size)
        smooth.save(folder / f"{number}.{'PNG' if number % 2 else 'jpg'}")
    return folder


def samples_of(
    path, photos, shape=("n", 3, "h", "w"), element=TensorProto.FLOAT, size=None, mean=None, std=None
):
    b = Builder({"x": list(shape)})
    b.inputs[0].type.tensor_type.elem_type = element
    path.parent.mkdir(exist_ok=True)
    onnx.save(b.model(b.node("Cast", "x", to=TensorProto.FLOAT)), path)
    return Samples(Inputs.of(photos, size, mean, std), Session(open_source(path).model()))


def fed(samples):
    return [batch.feeds["x"][0] for batch in samples.batches()]


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ViT", {"size": {"height": 24, "width": 32}}),
        ("ConvNext", {"size": {"shortest_edge": 28}}),
        ("ConvNext", {"size": {"shortest_edge": 384}}),
        ("CLIP", {"size": {"shortest_edge": 30}, "crop_size": {"height": 24, "width": 24}}),
        ("DeiT", {"size": {"height": 32, "width": 32}, "crop_size": {"height": 27, "width": 27}}),
        ("ViT", {"size": {"height": 24, "width": 24}, "do_normalize": False, "do_rescale": False}),
    ],
)
@pytest.mark.parametrize("place", ["m.onnx", "onnx/m.onnx"])
def test_images_are_prepared_as_transformers_prepares_them(tmp_path, photos, kind, settings, place, notes):
    processor = getattr(transformers, f"{kind}ImageProcessorPil")(**settings)
    processor.save_pretrained(tmp_path)
    expected = processor([Image.open(path) for path in sorted(photos.iterdir())], return_tensors="np")
    samples = samples_of(tmp_path / place, photos)
    np.testing.assert_allclose(fed(samples), expected["pixel_values"], atol=1e-5)
    assert next(iter(notes)).startswith("8 images prepared by preprocessor_config.json: RGB, ")


@pytest.mark.parametrize(
    ("size", "mean"), [("16x20", "0.5"), ("16 X 20", "[0.5, 0.5, 0.5]"), ((16, 20), 0.5)]
)
def test_options_say_how_and_the_report_repeats_it(tmp_path, size, mean, notes):
    Image.new("RGB", (70, 30), (255, 51, 0)).save(tmp_path / "a.png")
    samples = samples_of(tmp_path / "m.onnx", tmp_path, size=size, mean=mean, std="0.5,0.25,0.1")
    np.testing.assert_allclose(
        fed(samples), np.broadcast_to(np.reshape([1, -1.2, -5], (3, 1, 1)), (1, 3, 16, 20)), rtol=1e-5
    )
    assert "scaled and cropped to 16x20, values from 0 to 1, less 0.5" in " ".join(notes)


def test_the_models_input_gives_the_size_the_order_of_axes_and_the_type(tmp_path, photos):
    pixels = fed(samples_of(tmp_path / "m.onnx", photos, [1, 64, 64, 3], TensorProto.UINT8))
    np.testing.assert_array_equal(pixels[2], Image.open(photos / "2.jpg"))
    assert fed(samples_of(tmp_path / "m.onnx", photos, ["n", 1, 9, 8], mean=0, std=1))[0].shape == (1, 9, 8)


def test_an_image_reads_as_a_viewer_shows_it_however_it_was_saved(tmp_path):
    grey = np.repeat(np.uint8([[0, 60, 120, 240]]), 4, axis=0)
    Image.fromarray(grey).save(tmp_path / "a.png")
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "b.png")
    Image.fromarray(grey).convert("P").save(tmp_path / "c.gif")
    (exif := Image.Exif())[0x0112] = 3  # upside down
    Image.fromarray(grey[:, ::-1]).convert("RGBA").save(tmp_path / "d.png", exif=exif)
    pixels = fed(samples_of(tmp_path / "m.onnx", tmp_path, size=4, mean=0, std=1))
    np.testing.assert_allclose(pixels, np.broadcast_to(grey / 255, (4, 3, 4, 4)), rtol=1e-6)


def test_an_unreadable_image_is_named_and_the_rest_go_on(tmp_path, photos, notes):
    (photos / "cut.jpg").write_bytes((photos / "0.jpg").read_bytes()[:700])
    (photos / "empty.png").touch()
    (photos / "._0.jpg").write_bytes(b"attributes")
    samples = samples_of(tmp_path / "m.onnx", photos, size=8, mean=0, std=1)
    assert (samples.count, [*notes][1]) == (
        8,
        "Left out, as images that cannot be read: cut.jpg, empty.png.",
    )


@pytest.mark.parametrize(
    ("config", "options", "kind", "message"),
    [
        (None, {"size": 8}, UsageError, "Give their normalisation"),
        (None, {"mean": 0, "std": 1}, UsageError, r"Give their size, as in --image-size 224\. Or"),
        (None, {}, UsageError, "--image-size .* --image-mean .* --image-std"),
        (None, {"size": "big"}, UsageError, "written as 224"),
        (None, {"size": 1e9}, UsageError, "from 1 to 16,384"),
        (None, {"mean": "123.7,116.3,103.5"}, UsageError, "by 255"),
        (None, {"std": 0}, UsageError, "above zero"),
        ({"do_flip_channel_order": True}, {}, InputError, "do_flip_channel_order"),
        ({"size": 8}, {}, InputError, "gives no size, mean and deviation"),
    ],
)
def test_nothing_about_the_pixels_is_guessed(tmp_path, photos, config, options, kind, message):
    if config:
        (tmp_path / "preprocessor_config.json").write_text(json.dumps(config))
    with pytest.raises(kind, match=message):
        samples_of(tmp_path / "m.onnx", photos, **options)


def test_every_verb_that_runs_a_graph_takes_images(tmp_path, photos):
    b = Builder({"x": ["n", 3, 8, 8]})
    onnx.save(
        b.model(b.conv(b.node("Relu", b.conv("x", 3, 64, kernel=3)), 64, 32)), path := tmp_path / "m.onnx"
    )
    images = {"inputs": photos, "image_mean": 0.5, "image_std": 0.5}
    reports = [
        ws.calibrate(path, **images),
        ws.prune(path, sparsity=0.2, **images),
        ws.quantize(path, precision="int8", **images),
        ws.compare(path, tmp_path / "m_int8.onnx", **images),
    ]
    assert all(any(note.startswith("8 images prepared") for note in each.notes) for each in reports)
    assert ws.pack(path, budget="error=0.05", **images).passed
    onnx.save(residual_network(), path)
    with pytest.raises(InputError, match="1 or 3 channels"):
        ws.calibrate(path, force=True, **images)
