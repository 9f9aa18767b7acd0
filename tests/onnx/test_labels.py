"""Accuracy on labelled samples, and budgets on it."""

import json

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from PIL import Image
from sklearn.metrics import top_k_accuracy_score

import weightsmith as ws
from weightsmith.evaluation.accuracy import interval, samples_to_show
from weightsmith.render.verdict import verdict_on

RNG = np.random.default_rng(0)
FIRST, SECOND = np.float32(RNG.normal(size=(12, 64))), np.float32(RNG.normal(size=(64, 8)))
X = np.float32(RNG.normal(size=(2000, 12)))
IMAGE_OPTIONS = {"image_mean": 0, "image_std": 1}


def scores(x, second=SECOND):
    return np.maximum(x.reshape(len(x), -1) @ FIRST, 0) @ second


LABELS = np.where(RNG.random(len(X)) < 0.8, scores(X).argmax(1), RNG.integers(8, size=len(X)))


def classifier(path, second=SECOND, shape=(12,)):
    steps = (
        ("Flatten", ["x"], "a"),
        ("MatMul", ["a", "w"], "b"),
        ("Relu", ["b"], "c"),
        ("MatMul", ["c", "v"], "y"),
    )
    graph = helper.make_graph(
        [helper.make_node(operator, inputs, [output]) for operator, inputs, output in steps],
        "classifier",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["n", *shape])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["n", second.shape[1]])],
        [numpy_helper.from_array(FIRST, "w"), numpy_helper.from_array(second, "v")],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
    return path


def saved(path, count=None, labels=LABELS):
    np.savez(path, x=X[:count], labels=labels[:count])
    return path


@pytest.fixture
def model(tmp_path):
    return classifier(tmp_path / "a.onnx")


@pytest.mark.parametrize("labels", [LABELS, np.eye(8)[LABELS], np.float32(LABELS[:, None])])
def test_top_1_and_top_5_are_scikit_learns(model, tmp_path, labels):
    noisy = np.float32(SECOND + 0.3 * RNG.normal(size=SECOND.shape))
    report = ws.compare(
        model, classifier(tmp_path / "b.onnx", noisy), inputs=saved(tmp_path / "x.npz", labels=labels)
    )
    for top in (report.run.accuracy.top1, report.run.accuracy.top5):
        expected = [top_k_accuracy_score(LABELS, scores(X, each), k=top.k) for each in (SECOND, noisy)]
        assert [top.a, top.b] == pytest.approx(expected)
        assert top.low < top.b - top.a < top.high
    assert report.notes == []


@pytest.mark.parametrize(
    ("count", "lost", "gained"), [(100, 0.02, 0.0), (400, 0.01, 0.005), (2000, 0.1, 0.08)]
)
def test_the_interval_holds_the_true_difference_95_times_in_100(count, lost, gained):
    draws = np.random.default_rng(1).multinomial(count, [lost, gained, 1 - lost - gained], 2000)
    bounds = np.array([interval(down, up, count) for down, up, _ in draws])
    assert ((bounds[:, 0] <= gained - lost) & (gained - lost <= bounds[:, 1])).mean() > 0.94
    assert np.median(bounds[:, 1] - bounds[:, 0]) < 1.5 * 3.92 * np.std((draws[:, 1] - draws[:, 0]) / count)


def test_too_few_samples_fail_a_budget_and_the_report_says_how_many_would_do(model, tmp_path):
    needed = samples_to_show(0.01)
    few = ws.compare(model, model, inputs=saved(tmp_path / "few.npz", needed - 1), budget="top1=0.01")
    assert not few.passed
    assert f"it would take about {needed}" in " ".join(few.notes)
    assert ws.compare(model, model, inputs=saved(tmp_path / "x.npz", needed), budget="top1=0.01").passed
    with pytest.raises(ws.WeightsmithError, match=f"too few to tell a loss of 1%. It takes {needed} held"):
        ws.quantize(model, precision="int8", inputs=tmp_path / "x.npz", budget="top1=0.01")


def test_prune_and_quantize_keep_to_a_budget_on_accuracy(model, tmp_path):
    options = {"inputs": saved(tmp_path / "x.npz"), "budget": "top1=0.08"}
    pruned, lowered = (
        ws.prune(model, channels=True, **options),
        ws.quantize(model, precision="int8", **options),
    )
    assert 0 < pruned.sparsity < 0.5
    for report in (pruned, lowered):
        assert report.passed
        assert report.run.accuracy.samples > 1600
        top = ws.compare(model, report.output, inputs=options["inputs"]).run.accuracy.top1
        assert top.a - top.b < 0.08


@pytest.mark.parametrize(
    ("labels", "budget", "said"),
    [
        (LABELS + 1, "top1=0.1", "runs from 1 to 8, and the model's classes from 0 to 7"),
        (LABELS / 3, "top1=0.1", "Give a whole number"),
        ((LABELS + 1) % 8, "top1=0.05", "The original is right on only"),
        (LABELS, "top1=1", "for one point, give top1=0.01"),
    ],
)
def test_labels_that_cannot_be_right_are_refused(model, tmp_path, labels, budget, said):
    with pytest.raises(ws.WeightsmithError, match=said):
        ws.compare(model, model, inputs=saved(tmp_path / "x.npz", labels=labels), budget=budget)


def test_copies_count_once_and_an_array_that_is_no_labels_is_only_noted(model, tmp_path):
    np.savez(tmp_path / "x.npz", x=np.tile(X[:3], (100, 1)), labels=np.tile(scores(X[:3]).argmax(1), 100))
    report = ws.compare(model, model, inputs=tmp_path / "x.npz", budget="top1=0.01")
    assert (report.passed, report.run.accuracy.samples) == (False, 3)
    report = ws.compare(model, model, inputs=saved(tmp_path / "x.npz", labels=LABELS / 3))
    assert report.run.accuracy is None
    assert "Accuracy was not counted" in " ".join(report.notes)


def test_a_budget_on_accuracy_needs_labels_and_a_graph(model, tmp_path):
    np.savez(tmp_path / "x.npz", x=X[:50])
    with pytest.raises(ws.UsageError, match="a folder for each class"):
        ws.prune(model, channels=True, inputs=tmp_path / "x.npz", budget="top1=0.1")
    with pytest.raises(ws.UsageError, match="top1 is for ONNX classifiers"):
        ws.quantize("model.gguf", budget="top1=0.1")


def photos(folder, names):
    """Each lies in the folder of the class that the model gives it."""
    second, pixels = (
        SECOND[:, :3] - SECOND[:, :3].mean(0),
        RNG.integers(256, size=(60, 2, 2, 3), dtype=np.uint8),
    )
    classes = scores(pixels.transpose(0, 3, 1, 2) / 255, second).argmax(1)
    assert len(set(classes)) == 3
    for number, (each, own) in enumerate(zip(pixels, classes, strict=True)):
        (folder / "photos" / names[own]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(each).save(folder / "photos" / names[own] / f"{number}.png")
    (folder / "config.json").write_text(json.dumps({"id2label": {0: "Tabby, tabby cat", 1: "dog", 2: "ant"}}))
    return classifier(folder / "model.onnx", second, (3, 2, 2))


@pytest.mark.parametrize(
    "names",
    [("tabby_cat", "Dog", "ant"), ("0", "01", "2"), ("n01", "n02", "n10"), ("val/0/a", "val/1/0", "val/2/0")],
)
def test_class_folders_go_by_label_by_number_or_by_order(tmp_path, names):
    model = photos(tmp_path, names)
    accuracy = ws.compare(model, model, inputs=tmp_path / "photos", **IMAGE_OPTIONS).run.accuracy
    assert (accuracy.top1.a, accuracy.samples, accuracy.top5) == (1, 60, None)


@pytest.mark.parametrize("names", [("2023", "2024", "2024"), ("kitten", "dog", "ant")])
def test_folders_that_are_not_the_models_classes_are_refused(tmp_path, names):
    model = photos(tmp_path, names)
    with pytest.raises(ws.WeightsmithError, match=f"name no one class of it: '?{names[0]}"):
        ws.quantize(model, precision="int8", inputs=tmp_path / "photos", **IMAGE_OPTIONS)
    ws.calibrate(model, inputs=tmp_path / "photos", **IMAGE_OPTIONS)  # which needs no labels


def test_a_sample_with_two_labels_is_not_counted(model, tmp_path):
    right = scores(X[:50]).argmax(1)
    np.savez(tmp_path / "x.npz", x=np.r_[X[:10], X[:50]], labels=np.r_[(right[:10] + 1) % 8, right])
    report = ws.compare(model, model, inputs=tmp_path / "x.npz")
    assert (report.run.accuracy.samples, report.run.accuracy.top1.a) == (40, 1)
    assert "20 samples with copies in other classes" in " ".join(report.notes)


def test_the_verdict_draws_nothing_from_labels_that_the_original_fails(model, tmp_path):
    report = ws.compare(model, model, inputs=saved(tmp_path / "x.npz", labels=np.roll(LABELS, 1) // 4))
    assert "the samples show nothing" in verdict_on(report)
