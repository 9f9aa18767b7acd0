import tracemalloc

import numpy as np
import pytest
from onnx import TensorProto

from tests.onnx.building import Builder
from weightsmith.core.errors import InputError
from weightsmith.onnx.runtime.samples import Samples
from weightsmith.onnx.runtime.sessions import Session
from weightsmith.onnx.runtime.split import Split
from weightsmith.sources.inputs import Inputs

X = np.arange(28, dtype=np.float32).reshape(7, 4)


def taking(element=TensorProto.FLOAT, **shapes):
    b = Builder(shapes)
    for each in b.inputs:
        each.type.tensor_type.elem_type = element
    return Session(b.model(*(b.node("Cast", name, to=TensorProto.FLOAT) for name in shapes)), threads=1)


def samples_at(location, *sessions):
    return Samples(Inputs(location), *sessions)


@pytest.fixture
def npz(tmp_path):
    def save(name="inputs.npz", **arrays):
        np.savez(tmp_path / name, **arrays)
        return tmp_path / name

    return save


@pytest.mark.parametrize(("batch", "sizes"), [("n", [3, 3, 1]), (1, [1] * 7), (5, [5, 5])])
def test_every_sample_comes_once_whatever_the_batch_size(npz, batch, sizes, notes):
    samples = samples_at(npz(x=X, ids=np.arange(7)), taking(x=[batch, 4]))
    batches = list(samples.batches(3))
    assert (samples.count, ["'ids'" in note for note in notes]) == (7, [True])
    assert [len(each.feeds["x"]) for each in batches] == sizes
    np.testing.assert_array_equal(np.concatenate([each.trim(each.feeds["x"]) for each in batches]), X)


def test_a_folder_holds_samples_of_different_shapes(npz, tmp_path):
    npz("a.npz", x=X)
    npz("b.npz", x=X[:2, :3])
    (tmp_path / "README.txt").write_text("not inputs")
    batches = samples_at(tmp_path, taking(x=["n", "length"])).batches(8)
    assert [each.feeds["x"].shape for each in batches] == [(7, 4), (2, 3)]


@pytest.mark.parametrize("scales", [np.ones(3), np.ones((7, 3))])
def test_an_input_with_no_batch_axis_is_given_once_or_for_each_sample(npz, scales):
    batches = list(samples_at(npz(x=X, scales=scales), taking(x=["n", 4], scales=[3])).batches(2))
    assert sum(each.count for each in batches) == 7
    assert {each.feeds["scales"].shape for each in batches} == {(3,)}


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_memory_does_not_grow_with_the_number_of_samples(tmp_path, save):
    session, peaks = taking(x=["n", 1 << 15]), []
    for count in (100, 400):
        save(tmp_path / f"{count}.npz", x=np.ones((count, 1 << 15), np.float32))
        tracemalloc.start()
        assert sum(each.count for each in samples_at(tmp_path / f"{count}.npz", session).batches(4)) == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 4e6  # the samples grew by 39 MB


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"arr_0": X, "y": X}, r"no array 'x': it holds 'arr_0', 'y'.*takes 'x' as float32 \[n, 4\]"),
        ({"x": X[:, :3], "y": X}, r"'x' is float32 \[7, 3\], but .* takes 'x' as float32 \[n, 4\]"),
        ({"x": X[0], "y": X}, r"'x' is float32 \[4\]"),
        ({"x": np.uint8(X), "y": X}, r"'x' is uint8 \[7, 4\]"),
        ({"x": X, "y": X[:2]}, "'x' has 7, 'y' has 2"),
        ({"x": X[:0], "y": X[:0]}, "at least one"),
        ({"x": X, "y": X * np.nan}, "'y' holds NaN"),
    ],
)
def test_inputs_that_do_not_fit_are_named_with_what_is_expected(npz, arrays, message):
    with pytest.raises(InputError, match=rf"inputs\.npz.*{message}"):
        list(samples_at(npz(**arrays), taking(x=["n", 4], y=["n", 4])).batches())


STATEFUL = {"x": ["n", 4], "state": [2, "n", 3]}
STATES = np.arange(42, dtype=np.float32).reshape(7, 2, 3)


@pytest.mark.parametrize(
    "files",
    [
        [{"x": X, "state": STATES}],
        [{"x": X, "state": STATES.swapaxes(0, 1)}],
        [{"x": X[:, None], "state": STATES[:, :, None]}],
        [{"x": x[None], "state": state[:, None]} for x, state in zip(X, STATES, strict=True)],
    ],
    ids=["samples first", "one large batch", "stacked runs", "a run in each file"],
)
def test_a_state_may_be_saved_in_any_natural_layout(npz, tmp_path, files):
    for number, arrays in enumerate(files):
        npz(f"{number}.npz", **arrays)
    feeds = [each.feeds for each in samples_at(tmp_path, taking(**STATEFUL)).batches()]
    np.testing.assert_array_equal([each["x"][0] for each in feeds], X)
    np.testing.assert_array_equal([each["state"][:, 0] for each in feeds], STATES)


def test_a_file_that_cannot_be_cut_into_samples_is_one_run(npz):
    samples = samples_at(npz(points=X, edges=X[:3, :2]), taking(points=["p", 4], edges=["e", 2]))
    assert [{name: each.shape for name, each in batch.feeds.items()} for batch in samples.batches()] == [
        {"points": (7, 4), "edges": (3, 2)}
    ]


def test_integers_are_narrowed_only_if_they_fit(npz):
    session = taking(TensorProto.INT32, x=["n"])
    [batch] = samples_at(npz(x=np.int64([7])), session).batches()
    assert session.run(batch.feeds)["Cast0"] == [7]
    with pytest.raises(InputError, match="do not fit in int32"):
        list(samples_at(npz(x=np.int64([1 << 40])), session).batches())


def test_models_that_fix_different_batch_sizes_are_refused(npz):
    with pytest.raises(InputError, match="different batch sizes, 1 and 2"):
        samples_at(npz(x=X), taking(x=[1, 4]), taking(x=[2, 4]))


def test_a_folder_with_no_inputs_says_so(tmp_path):
    (tmp_path / "photo.raw").write_bytes(b"pixels")
    with pytest.raises(InputError, match=r"holds no \.npz file"):
        samples_at(tmp_path, taking(x=["n", 4]))


@pytest.mark.parametrize(
    ("x", "cause"), [(0 * X, "only zeros"), (0 * X[:1], "only zeros"), (X[[1] * 9], "all alike")]
)
def test_samples_that_say_nothing_are_refused(npz, x, cause):
    with pytest.raises(InputError, match=cause):
        Split(samples_at(npz(x=x), taking(x=["n", 4])))


@pytest.mark.parametrize("batch", ["n", 2])
@pytest.mark.parametrize("repeat", [np.tile, np.repeat])
def test_no_sample_that_is_held_out_is_a_copy_of_one_to_calibrate_on(npz, batch, repeat):
    split = Split(samples_at(npz(x=X[repeat(np.arange(7), 4)]), taking(x=[batch, 4])))
    fitted, held_out = (
        {row[0] for each in batches for row in each.feeds["x"]}
        for batches in (split.calibration("Calibrating"), split.held_out())
    )
    assert held_out
    assert len(fitted) > 3
    assert not fitted & held_out
