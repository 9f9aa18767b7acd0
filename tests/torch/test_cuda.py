"""Everything that takes a model or a tensor, given one that is on a GPU. The CPU is the reference."""

import copy

import numpy as np
import onnxruntime
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pack_padded_sequence

import weightsmith as ws
from tests.torch.export.test_entry import Calling, assert_matches
from tests.torch.export.test_operators import soft_clip
from tests.torch.export.test_pretrained import SMALL, bert
from tests.torch.export.tiny_dino import tiny_grounding_dino
from tests.torch.test_profiling import MACS, Call, Restless, grouped_attention
from tests.torch.tiny_language_model import save_language_model
from weightsmith.core.errors import CheckError
from weightsmith.torch import calibrate, export_onnx, freeze, from_pretrained, profile

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

TOKENS = torch.arange(24).reshape(2, 12)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@pytest.fixture
def tf32():
    """Convolutions use TF32 unasked, and most training scripts turn it on for products too."""
    torch.set_float32_matmul_precision("high")
    yield
    assert (torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32) == ("high", True)
    torch.set_float32_matmul_precision("highest")


def classifier():
    """Wide enough for cuDNN to choose TF32, with logits large enough to show it."""
    model = nn.Sequential(
        *(nn.Conv2d(3, 64, 3), nn.BatchNorm2d(64), nn.ReLU(), nn.Conv2d(64, 64, 3), nn.Tanh()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 16)),
    )
    model[-1].weight.data *= 300
    return model


def llama():
    return tf.LlamaForCausalLM(tf.LlamaConfig(vocab_size=50, tie_word_embeddings=True, **SMALL))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.lstm, self.head = nn.Embedding(24, 8), nn.LSTM(8, 8, 2, dropout=0.5), nn.Linear(8, 5)

    def forward(self, ids):
        return self.head(self.lstm(self.table(ids))[0])


def snapshot(model):
    """Optimisers and CUDA graphs hold on to the tensors and to their addresses."""
    tensors = model.state_dict(keep_vars=True)
    return {name: (id(t), t.device, t.data_ptr(), t.dtype, t.tolist()) for name, t in tensors.items()}


def bits(tensor):
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()


# Freezing


@pytest.mark.parametrize("how", ["plain", "float16", "bfloat16", "compiled"])
def test_frozen_tensors_hold_through_moves_and_fused_steps(how):
    model = classifier()
    model[-1].reset_parameters()
    before = copy.deepcopy(model.state_dict())
    frozen = freeze(model, train="7")
    model.to("cuda", memory_format=torch.channels_last).train()
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1, fused=True)
    scaler = torch.amp.GradScaler(init_scale=4, enabled=how == "float16")
    run = torch.compile(model, fullgraph=True) if how == "compiled" else model
    for _ in range(3):
        with torch.autocast("cuda", getattr(torch, how, None), enabled="16" in how):
            loss = run(torch.randn(4, 3, 8, 8, device="cuda")).square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    frozen.verify()
    after = model.cpu().state_dict()
    assert [name for name in before if not torch.equal(before[name], after[name])] == ["7.weight", "7.bias"]
    frozen.verify()


def test_a_freeze_in_mid_training_holds_and_one_changed_bit_is_found():
    model = Tagger().cuda()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    model(TOKENS.cuda()).sum().backward()
    optimizer.step()
    with freeze(model, "lstm") as frozen:
        model(TOKENS.cuda()).sum().backward()
        optimizer.step()
        frozen.verify()
        model.lstm.bias_hh_l1.view(torch.int32)[0] ^= 1
        with pytest.raises(CheckError, match="bias_hh_l1"):
            frozen.verify()
    assert all(parameter.requires_grad for parameter in model.parameters())


# Profiling


@pytest.mark.parametrize("inputs_on", ["cuda", "cpu"])
@pytest.mark.parametrize("case", MACS)
def test_multiply_accumulates_follow_the_arithmetic(case, inputs_on):
    build, shapes, expected = MACS[case]
    result = profile(build().cuda(), tuple(torch.randn(shape, device=inputs_on) for shape in shapes))
    assert (result.macs, result.notes) == (expected, [])


@pytest.mark.parametrize(
    ("backend", "key_heads", "width"),
    [
        ("FLASH_ATTENTION", 2, 64),
        ("FLASH_ATTENTION", 4, 20),  # which torch pads to 24
        ("EFFICIENT_ATTENTION", 4, 64),
        ("CUDNN_ATTENTION", 2, 64),
        ("MATH", 2, 20),
    ],
)
def test_every_attention_kernel_counts_the_same(backend, key_heads, width):
    shapes = [(2, 4, 5, width), (2, key_heads, 7, width), (2, key_heads, 7, width)]
    inputs = tuple(torch.randn(shape).to("cuda", torch.float16).requires_grad_() for shape in shapes)
    with sdpa_kernel(getattr(SDPBackend, backend)):
        result = profile(Call(grouped_attention).cuda(), inputs)
    assert (result.macs, result.notes) == (2 * 4 * 5 * 7 * width * 2, [])


def test_padded_heads_count_as_they_are_inside_a_layer():
    layer = nn.TransformerEncoderLayer(40, 2, 16, batch_first=True)
    x = torch.randn(3, 5, 40)
    expected = profile(layer, x).macs
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        assert profile(layer.cuda().half(), x.cuda().half()).macs == expected


@pytest.mark.parametrize("cudnn", [True, False])
@pytest.mark.parametrize(
    ("build", "example"),
    [
        (lambda: nn.LSTM(3, 8, 2, proj_size=4, bias=False), lambda: torch.randn(5, 2, 3)),
        (lambda: nn.RNN(3, 4, 2, batch_first=True).eval(), lambda: torch.randn(5, 2, 3)),
        (lambda: nn.GRU(3, 4), lambda: pack_padded_sequence(torch.randn(5, 2, 3), [5, 2])),
        (lambda: nn.LSTMCell(3, 4), lambda: torch.randn(2, 3)),
        (lambda: nn.GRUCell(3, 4), lambda: torch.randn(2, 3)),
        (lambda: nn.Conv2d(4, 4, 3, groups=4), lambda: torch.randn(2, 4, 9, 9)),
        (lambda: nn.ConvTranspose3d(4, 6, 3, groups=2), lambda: torch.randn(2, 4, 3, 3, 3)),
        (classifier, lambda: torch.randn(2, 3, 9, 9)),
        (Tagger, lambda: TOKENS),
        (llama, lambda: TOKENS),
    ],
)
def test_layers_count_as_on_the_cpu_with_cudnn_or_without(build, example, cudnn, monkeypatch):
    model, x = build(), example()
    expected = profile(model, x)
    monkeypatch.setattr(torch.backends.cudnn, "enabled", cudnn)
    before = snapshot(model.cuda())
    for inputs in (x.cuda(), x):
        result = profile(model, inputs)
        assert (result.macs, result.parameters, result.notes) == (
            expected.macs,
            expected.parameters,
            expected.notes,
        )
    assert snapshot(model) == before


def test_flattening_recurrent_weights_is_no_work():
    model = Tagger().cuda()
    expected = profile(model, TOKENS).macs
    model.register_forward_pre_hook(lambda model, inputs: model.lstm.flatten_parameters())
    result = profile(model, TOKENS)
    assert (result.macs, result.notes) == (expected, [])


def test_lengths_stay_on_the_cpu_beside_inputs_that_are_on_the_gpu():
    model = Call(pack_padded_sequence).cuda()
    assert profile(model, (torch.randn(5, 2, 3).cuda(), torch.tensor([5, 2]))).macs == 0


@pytest.mark.parametrize("build", [Restless, Tagger, lambda: Calling(lambda x: functional.dropout(x * 1.0))])
def test_profiling_leaves_the_model_and_the_gpus_random_state(build):
    model = build().cuda()
    before, random = snapshot(model), torch.cuda.get_rng_state()
    profile(model, torch.arange(3).cuda())
    assert torch.equal(torch.cuda.get_rng_state(), random)
    assert snapshot(model) == before


# Exporting


@pytest.mark.parametrize("inputs_on", ["cuda", "cpu"])
def test_tf32_does_not_fail_an_export_and_the_model_stays_as_it_was(path, tf32, inputs_on):
    model, x = classifier().cuda(), torch.randn(2, 3, 16, 16)
    before = snapshot(model)
    report = export_onnx(model, x.to(inputs_on), path)
    assert (snapshot(model), model.training) == (before, True)
    assert report.inputs[0].shape == ["batch", 3, "height", "width"]
    actual = onnxruntime.InferenceSession(path).run(None, {"input": x.numpy()})[0]
    np.testing.assert_allclose(actual, model.cpu().eval()(x).detach(), atol=1e-3)


def test_a_model_that_names_the_gpu_in_its_code_exports(path, tf32):
    outside = torch.randn(3, 1, 1, device="cuda")
    shift = Calling(lambda x: x.cuda() * outside + torch.ones(x.shape, device="cuda").mul_(2))
    model = nn.Sequential(shift, classifier()).cuda()
    before = snapshot(model)
    report = export_onnx(model, torch.randn(2, 3, 16, 16).cuda(), path)
    assert report.inputs[0].shape == ["batch", 3, "height", "width"]
    assert snapshot(model) == before


def test_a_failed_export_leaves_the_model_on_the_gpu(path):
    model = nn.Sequential(Tagger(), Calling(lambda x: x / int(x.shape[1]))).cuda()
    before = snapshot(model)
    with pytest.raises(CheckError):
        export_onnx(model, TOKENS.cuda(), path)
    assert snapshot(model) == before
    assert model(TOKENS.cuda()).is_cuda


def test_sizes_past_a_table_of_positions_leave_the_gpu_usable(path):
    """On a GPU an index out of range is an assertion, after which every CUDA call in the process fails."""
    table = nn.Embedding(12, 4).cuda()
    model = Calling(lambda x: table(torch.arange(x.shape[1], device=x.device)) * x[..., None])
    model.table = table
    assert export_onnx(model, torch.randn(2, 12).cuda(), path).inputs[0].shape == ["batch", "sequence"]
    assert model(torch.ones(1, 3).cuda()).isfinite().all()


@pytest.mark.parametrize(("dtype", "written"), [(torch.float16, "float16"), (torch.bfloat16, "float32")])
@pytest.mark.parametrize("build", [classifier, llama])
def test_a_model_in_half_precision_exports(path, build, dtype, written):
    model = build().to("cuda", dtype)
    before = snapshot(model)
    example = torch.randn(2, 3, 16, 16).to("cuda", dtype) if build is classifier else None
    assert export_onnx(model, example, path).outputs[0].dtype == written
    assert snapshot(model) == before


def test_an_export_under_autocast_is_in_the_models_own_precision(path):
    with torch.autocast("cuda"):
        report = export_onnx(classifier().cuda(), torch.randn(2, 3, 16, 16).cuda(), path)
    assert report.outputs[0].dtype == "float32"


@pytest.mark.parametrize("build", [bert, llama, tiny_grounding_dino])
def test_a_transformers_model_exports_without_an_example(path, build):
    model = build().cuda()
    before = snapshot(model)
    assert len(export_onnx(model, None, path).checks) > 2
    assert snapshot(model) == before


def test_a_recurrent_model_exports_and_trains_on(path):
    model = Tagger().cuda()
    before = snapshot(model)
    export_onnx(model, TOKENS.cuda(), path)
    assert snapshot(model) == before
    model(TOKENS.cuda()).sum().backward()
    assert_matches(path, model.cpu().eval()(TOKENS), ids=TOKENS)


def test_a_custom_operator_exports_from_the_gpu(path):
    model = nn.Sequential(nn.Linear(4, 4), Calling(lambda x: soft_clip(x, limit=2.0))).cuda()
    assert export_onnx(model, torch.randn(2, 4).cuda(), path).custom_nodes == {"acme::soft_clip": 1}
    x = torch.randn(5, 4)
    assert_matches(path, model(x.cuda()).cpu(), input=x)


# Calibrating


@pytest.mark.parametrize("batches_on", ["cuda", "cpu"])
@pytest.mark.parametrize("build", [classifier, llama, Tagger])
def test_statistics_are_those_of_the_cpu(tmp_path, build, batches_on):
    model = build()
    batches = [torch.randn(8, 3, 9, 9) if build is classifier else torch.randint(24, (8, 12)) for _ in "ab"]
    calibrate(model, batches, tmp_path / "cpu.stats")
    before = snapshot(model.cuda())
    calibrate(model, (batch.to(batches_on) for batch in batches), tmp_path / "cuda.stats")
    assert (snapshot(model), torch.backends.cudnn.enabled) == (before, True)
    expected, actual = (load_file(tmp_path / f"{device}.stats") for device in ("cpu", "cuda"))
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        # TF32 keeps 10 bits, and a ReLU passes a gradient or not on the last of them.
        assert torch.dist(actual[name].float(), values.float()) <= 1e-2 * values.float().norm(), name


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_statistics_from_half_precision_serve_the_saved_model(tmp_path, dtype):
    folder = save_language_model(tmp_path / "model", dtype)
    model = from_pretrained(folder).cuda()
    report = calibrate(model, [{"input_ids": torch.randint(96, (8, 32)).cuda()}], tmp_path / "a.stats")
    assert not report.unreached
    assert all(layer.has_sensitivity for layer in report.layers)
    ws.pack(folder, tmp_path / "a.wsz", bits=8, calibration=tmp_path / "a.stats")


def test_the_gpu_may_be_the_default_device(tmp_path, path):
    with torch.device("cuda"):
        model, x = classifier(), torch.randn(2, 3, 9, 9)
        assert profile(model, x).macs
        assert calibrate(model, [x], tmp_path / "a.stats").layers
        assert len(export_onnx(model, x, path).checks) == 4


# Loading and saving


@pytest.mark.parametrize("device_map", ["cuda", "auto", {"": 0}])
def test_an_archive_loads_onto_the_gpu(tmp_path, device_map):
    pytest.importorskip("accelerate")
    folder = save_language_model(tmp_path / "model", torch.bfloat16)
    ws.pack(folder, tmp_path / "model.wsz")
    model = from_pretrained(tmp_path / "model.wsz", device_map=device_map)
    original = tf.AutoModelForCausalLM.from_pretrained(folder, device_map=device_map, use_kernels=False)
    assert all(tensor.is_cuda for tensor in (*model.parameters(), *model.buffers()))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert torch.equal(model(TOKENS.cuda()).logits, original(TOKENS.cuda()).logits)


@pytest.mark.parametrize("suffix", ["safetensors", "pt", "wsz"])
def test_saved_tensors_keep_their_bits_and_their_ties(tmp_path, suffix):
    x = torch.randn(6, 4, device="cuda")
    tensors = {"x": x, "tied": x.detach(), "turned": x.T, "part": x[1:, ::2], "mask": x > 0, "none": x[:0]}
    tensors |= {"bf16": nn.Parameter(x.bfloat16()), "fp8": x.to(torch.float8_e4m3fn), "cpu": x.cpu()}
    tensors |= Tagger().cuda().state_dict()  # cuDNN's weights are views of one buffer
    ws.save(tensors, tmp_path / f"a.{suffix}")
    with ws.open(tmp_path / f"a.{suffix}") as saved:
        assert {n: saved[n].numpy().tobytes() for n in saved} == {n: bits(t) for n, t in tensors.items()}
        assert dict(saved.aliases) == ({"tied": "x"} if suffix == "pt" else {})


@pytest.mark.parametrize("scale", [None, 64])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_tensor_encodes_as_its_values(dtype, scale):
    weight = nn.Parameter((torch.randint(-99, 99, (8, 16)) / 64).to("cuda", dtype))
    assert ws.decode(ws.encode(weight.T, scale=scale)).tobytes() == bits(weight.T + 0)


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_training_checkpoint_is_read_and_resumes_after_packing(tmp_path, is_zip):
    model = Tagger().cuda()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    model(TOKENS.cuda()).sum().backward()
    optimizer.step()
    state = {
        "model": model.state_dict(),
        "adam": optimizer.state_dict(),
        "rng": torch.cuda.get_rng_state_all(),
    }
    torch.save(state, file := tmp_path / "step.pt", _use_new_zipfile_serialization=is_zip)
    expected = {f"model.{name}": tensor for name, tensor in state["model"].items()}
    expected |= {f"rng.{index}": tensor for index, tensor in enumerate(state["rng"])}
    for index, moments in state["adam"]["state"].items():
        expected |= {f"adam.state.{index}.{name}": tensor for name, tensor in moments.items()}
    with ws.open(file) as read:
        assert {n: read[n].numpy().tobytes() for n in read} == {n: bits(t) for n, t in expected.items()}

    ws.pack(file, tmp_path / "exact.wsz")
    ws.unpack(tmp_path / "exact.wsz", tmp_path / "exact.pt")
    assert (tmp_path / "exact.pt").read_bytes() == file.read_bytes()
    ws.pack(file, tmp_path / "lossy.wsz", scale=1024)
    ws.unpack(tmp_path / "lossy.wsz", tmp_path / "lossy.pt")
    resumed = torch.load(tmp_path / "lossy.pt")
    torch.testing.assert_close(resumed["model"], state["model"], rtol=0, atol=1 / 2048)
    torch.testing.assert_close(resumed["rng"], state["rng"])
    optimizer.load_state_dict(resumed["adam"])
