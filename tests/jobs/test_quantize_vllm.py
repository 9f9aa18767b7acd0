"""compressed-tensors folders, loaded by transformers with the real library, and held to vLLM's rules."""

import re
import subprocess
import sys

import pytest
import torch
import transformers
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationScheme
from safetensors.torch import load_file, save_file

import weightsmith as ws
from tests.formats.llama_cpp import FULL, SLIDING, TEXT, randomised, transformers_logits, with_predictor
from tests.jobs.folders import (
    GEMMA_EXPERTS,
    LARGE,
    TOKENS,
    calibrate,
    config_in,
    error,
    logits_in,
    make,
    meant_logits,
)
from tests.jobs.test_quantize_gguf import kl

PRECISIONS = {"w4a16": 0.45, "w8a16": 0.1, "fp8": 0.2, "nvfp4": 0.45}  # and the most error in the logits


def quantized(folder, name="vllm", **options):
    options = options if "calibration" in options else options | {"no_calibration": True}
    output = folder.with_name(name)
    return ws.quantize(folder, output, format="compressed-tensors", **options), output


def scheme_in_vllm(folder, *parts):
    """As vLLM finds that of a module that joins these. It is None for one in floats."""
    settings = config_in(folder)["quantization_config"]

    def matches(targets, name):
        return any(re.match(x[3:], name) if x.startswith("re:") else x in (name, "Linear") for x in targets)

    def group_of(name):
        groups = (each for each in settings["config_groups"].values() if matches(each["targets"], name))
        return None if matches(settings["ignore"], name) else next(groups)["weights"]

    first, *others = map(group_of, parts)
    assert all(each == first for each in others)
    return first


@pytest.mark.parametrize("precision", PRECISIONS)
def test_large_matrices_are_written_whole(tmp_path, monkeypatch, precision):
    monkeypatch.setattr("weightsmith.quant.quantizer._MOST_AT_ONCE", 3_000_000)
    model = make(tmp_path / "model", "llama", **LARGE)
    _, folder = quantized(tmp_path / "model", precision=precision)
    found = logits_in(folder)
    assert error(found, transformers_logits(model, TOKENS)) < PRECISIONS[precision]
    assert error(found, meant_logits(folder)) < 1e-4


@pytest.mark.parametrize("output", ["vllm", "model.gguf"])
def test_no_memory_is_asked_for_hessians_that_there_are_not(tmp_path, monkeypatch, output):
    monkeypatch.setattr("weightsmith.core.machine.free_memory", lambda mapped=0: 2e9)
    make(tmp_path / "model", "llama", **LARGE)
    precision = "w8a16" if output == "vllm" else "q8_0"
    assert ws.quantize(tmp_path / "model", tmp_path / output, precision=precision, no_calibration=True).files
    with pytest.raises(ws.WeightsmithError, match="GB of memory"):
        ws.quantize(tmp_path / "model", tmp_path / f"other-{output}", precision=precision)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "mixtral", "qwen3_5_moe_text"])
def test_transformers_gives_the_logits_that_were_meant(tmp_path, family, precision):
    model = make(tmp_path / "model", family)
    report, folder = quantized(tmp_path / "model", precision=precision)
    meant = meant_logits(folder)
    assert error(meant, transformers_logits(model, TOKENS)) < PRECISIONS[precision] * (1 + ("3_5" in family))
    is_warned = "drops the global scales" in " ".join(report.notes)
    assert (
        (error(logits_in(folder), meant) > 1e-4) == is_warned == (precision == "nvfp4" and family != "llama")
    )


def test_what_stays_in_floats_is_listed_and_explains_the_least_size(tmp_path):
    make(tmp_path / "model", "llama", tie_word_embeddings=False)
    report, _ = quantized(tmp_path / "model")
    floats = {each.name for each in report.layers if each.precision == "float32"}
    assert floats == {"model.embed_tokens", "lm_head"}
    with pytest.raises(ws.WeightsmithError, match=r"cannot be reached.* kB stays in floats"):
        quantized(tmp_path / "model", "small", bits=4)


def test_nvfp4_experts_decode_in_the_library_as_was_meant(tmp_path):
    make(tmp_path / "model", "qwen3_moe")
    _, folder = quantized(tmp_path / "model", precision="nvfp4")
    ws.convert(folder, tmp_path / "floats", dequantize=True)
    stored, meant = (load_file(each / "model.safetensors") for each in (folder, tmp_path / "floats"))
    scheme = QuantizationScheme(**config_in(folder)["quantization_config"]["config_groups"]["nvfp4"])
    for module in (name.removesuffix("weight") for name in meant if ".experts." in name):
        parts = {name.removeprefix(module): each for name, each in stored.items() if name.startswith(module)}
        found = BaseCompressor.get_value_from_registry(scheme.format).decompress(parts, scheme)["weight"]
        assert torch.equal(found.float(), meant[f"{module}weight"])


def test_fp8_is_measured_with_its_activations_rounded(tmp_path):
    model = make(tmp_path / "model", "llama")
    (text := tmp_path / "text.txt").write_text(TEXT * 3)
    report, folder = quantized(tmp_path / "model", precision="fp8", text=text)
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(TEXT * 3).input_ids
    original = transformers_logits(model, tokens)
    assert report.run.outputs[0].kl == pytest.approx(
        kl(original, logits_in(folder, tokens, rounds_inputs=True)), rel=0.15
    )
    assert report.run.outputs[0].kl > 1.4 * kl(original, meant_logits(folder, tokens))


@pytest.fixture(scope="module")
def calibrated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm") / "model"
    return folder, calibrate(folder)


@pytest.mark.parametrize("precision", ["w4a16", "nvfp4"])
def test_statistics_lower_the_loss(calibrated, precision):
    source, data = calibrated
    blind, _ = quantized(source, f"blind-{precision}", precision=precision, text=data["text"])
    fitted, _ = quantized(source, precision, precision=precision, **data)
    assert fitted.run.outputs[0].kl < blind.run.outputs[0].kl
    assert fitted.bits_per_weight == blind.bits_per_weight


def test_mixed_widths_load_and_keep_joined_modules_alike(calibrated):
    source, data = calibrated
    report, folder = quantized(source, "mixed", bits=7, **data)
    assert 6.5 < report.bits_per_weight <= 7
    assert error(logits_in(folder), meant_logits(folder)) < 0.01  # it expands experts in bfloat16
    stored, widths = load_file(folder / "model.safetensors"), set()
    for block in (f"model.layers.{number}" for number in range(3)):
        for joined in (
            [f"{block}.self_attn.{x}_proj" for x in ("q", "k", "v", "qkv")],
            [f"{block}.self_attn.o_proj"],
            [f"{block}.mlp.experts.{n}.{x}_proj" for n in range(4) for x in ("gate", "up", "down")],
        ):
            widths.add(bits := scheme_in_vllm(folder, *joined)["num_bits"])
            for name in (each for each in joined if "qkv" not in each):
                assert (
                    32 * stored[f"{name}.weight_packed"].shape[1] == bits * stored[f"{name}.weight_shape"][1]
                )
        assert scheme_in_vllm(folder, f"{block}.mlp.gate") is None
    assert widths == {4, 8}
    assert scheme_in_vllm(folder, "lm_head") is None


def test_a_budget_is_met_by_the_folder(calibrated):
    source, data = calibrated
    most = 0.5 * quantized(source, "four", **data)[0].run.outputs[0].kl
    report, folder = quantized(source, "budget", budget=f"kl={most}", **data)
    assert ws.compare(source, folder, text=data["text"]).run.outputs[0].kl <= most
    assert "w4a16" in {each.precision for each in report.layers}


def test_joined_nvfp4_modules_share_a_global_scale_and_no_scale_is_negative(tmp_path):
    model = make(tmp_path / "model", "llama")
    model.model.layers[0].self_attn.k_proj.weight.data *= 30
    model.save_pretrained(tmp_path / "model")
    stored = load_file(quantized(tmp_path / "model", precision="nvfp4")[1] / "model.safetensors")
    shared = {x: stored[f"model.layers.0.self_attn.{x}_proj.weight_global_scale"].item() for x in "qkvo"}
    assert shared["q"] == shared["k"] == shared["v"] < shared["o"]
    assert all((each.float() >= 0).all() for name, each in stored.items() if name.endswith("weight_scale"))


def test_towers_predictors_and_narrow_layers_are_ignored(tmp_path):
    text = make(tmp_path / "model", "qwen3_5_text", width=64).config.to_dict()
    vision = {"depth": 1, "hidden_size": 64, "intermediate_size": 80, "num_heads": 2, "out_hidden_size": 64}
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision)
    randomised(transformers.Qwen3_5ForConditionalGeneration(config)).save_pretrained(tmp_path / "model")
    weights = with_predictor(tmp_path / "model")
    _, folder = quantized(tmp_path / "model", precision="w8a16")
    stored = load_file(folder / "model.safetensors")
    for name in ("visual.blocks.0.attn.qkv", "mtp.layers.0.mlp.up_proj", "mtp.fc"):
        assert scheme_in_vllm(folder, name, f"model.{name}") is None
    for start in ("model", "language_model.model", "model.language_model"):
        assert scheme_in_vllm(folder, *(f"{start}.layers.0.linear_attn.in_proj_{x}" for x in "ab")) is None
        assert scheme_in_vllm(folder, f"{start}.layers.0.linear_attn.in_proj_z")["group_size"] == 32
    assert all(torch.equal(stored[x], weights[x]) for x in weights if "mtp" in x or "visual" in x)


@pytest.mark.parametrize(
    ("family", "settings", "expert"),
    [
        ("granitemoe", {}, "block_sparse_moe.experts.3.w3"),
        ("granitemoehybrid", {"num_local_experts": 4}, "block_sparse_moe.experts.3.up_proj"),
        ("gemma4_text", GEMMA_EXPERTS, "experts.3.up_proj"),
    ],
)
def test_stacked_experts_are_named_one_by_one_and_read_back_as_stacks(tmp_path, family, settings, expert):
    model = make(tmp_path / "model", family, **settings)
    report, folder = quantized(tmp_path / "model", precision="w8a16")
    assert f"model.layers.1.{expert}.weight_packed" in load_file(folder / "model.safetensors")
    assert "transformers cannot load" in " ".join(report.notes)
    assert error(meant_logits(folder), transformers_logits(model, TOKENS)) < 0.15


def test_joined_modules_may_stay_in_floats_together(tmp_path):
    make(tmp_path / "model", "qwen3_moe")
    _, folder = quantized(tmp_path / "model", exclude="*.1.self_attn.[qkv]_proj.weight")
    assert error(logits_in(folder), meant_logits(folder)) < 1e-4
    assert scheme_in_vllm(folder, "model.layers.1.self_attn.qkv_proj") is None
    report, folder = quantized(tmp_path / "model", "dense", exclude="*.experts.*")
    assert scheme_in_vllm(folder, "model.layers.0.mlp.experts.0.gate_proj") is None
    assert "cannot load experts in floats" in " ".join(report.notes)


@pytest.mark.parametrize(
    ("family", "options", "said"),
    [
        ("llama", {"exclude": "*.0.*.k_proj.*"}, r"k_proj.* cannot stay in floats without .*q_proj.*v_proj"),
        ("mixtral", {"exclude": "*.experts.1.*"}, "cannot stay in floats without"),
        ("qwen3_moe", {"group_size": 128}, "has 64 inputs, .* --group-size is 32 or 64"),
        ("gpt2", {}, "is a Conv1D"),
        ("llama", {"dst": "model.gguf"}, "This writes a folder"),
    ],
)
def test_what_vllm_cannot_load_is_refused_before_calibrating(tmp_path, monkeypatch, family, options, said):
    monkeypatch.chdir(tmp_path)
    make(tmp_path / "model", family)
    with pytest.raises(ws.WeightsmithError, match=said):
        ws.quantize("model", format="compressed-tensors", **options)
    assert [each.name for each in tmp_path.iterdir()] == ["model"]


def test_a_matrix_that_is_no_linear_layer_in_transformers_is_refused(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.IBertModel(transformers.IBertConfig(vocab_size=50, **sizes)).save_pretrained(
        tmp_path / "model"
    )
    with pytest.raises(ws.WeightsmithError, match=r"loads these in another way.*dense\.weight"):
        quantized(tmp_path / "model")


@pytest.mark.parametrize(
    ("family", "settings", "floats"),
    [
        ("nemotron_h", {"layers_block_type": ["attention", "mlp"] * 2, "layers": 4, "head_dim": 32}, ""),
        ("phimoe", {"num_local_experts": 2}, "gate.weight"),
        ("jamba", {"num_experts": 1, "attn_layer_period": 2, "attn_layer_offset": 1}, "mamba.in_proj.weight"),
    ],
)
def test_modules_that_transformers_renames_or_vllm_cannot_take(tmp_path, family, settings, floats):
    make(tmp_path / "model", family, tokenizer="gpt-2", **settings)
    most = quantized(tmp_path / "model", "eight", precision="w8a16")[0].bits_per_weight
    report, folder = quantized(tmp_path / "model", bits=most - 0.5)
    assert {"w4a16", "w8a16"} <= {each.precision for each in report.layers}
    assert error(logits_in(folder), meant_logits(folder)) < 1e-4
    assert any(name.endswith(floats) for name in load_file(folder / "model.safetensors"))


def test_keys_that_a_layer_holds_but_never_reads_are_rounded_with_its_queries(tmp_path):
    sharing = {"layers": 4, "layer_types": [SLIDING, FULL] * 2, "num_kv_shared_layers": 2, "head_dim": 32}
    make(tmp_path / "model", "gemma4_text", **sharing)
    weights = load_file(path := tmp_path / "model" / "model.safetensors")
    idle = {x.replace(".0.", ".2."): -weights[x] for x in weights if re.search(r"\.0\..*[kv]_proj", x)}
    save_file(weights | idle, path)
    (text := tmp_path / "text.txt").write_text(TEXT * 3)
    ws.calibrate(tmp_path / "model", tmp_path / "stats", text=text, blend=False)
    _, folder = quantized(tmp_path / "model", calibration=tmp_path / "stats", text=text)
    assert scheme_in_vllm(folder, *(f"model.layers.2.self_attn.{x}_proj" for x in "qkv"))["num_bits"] == 4


@pytest.mark.parametrize("format", ["compressed-tensors", "mlx"])
def test_with_statistics_it_needs_no_torch_and_writes_the_same(calibrated, format):
    source, data = calibrated
    outputs = [source.with_name(f"{format}-{each}") for each in ("without", "with")]
    script = "import sys; sys.modules.update(torch=None); from weightsmith.cli.app import main; main()"
    options = "--format", format, "--calibration", data["calibration"], "-o", outputs[0]
    subprocess.run([sys.executable, "-c", script, "quantize", source, *options], check=True)
    ws.quantize(source, outputs[1], format=format, **data)
    without, own = ({path.name: path.read_bytes() for path in each.iterdir()} for each in outputs)
    assert without == own
    assert {"config.json", "generation_config.json", "tokenizer.json"} < own.keys()
