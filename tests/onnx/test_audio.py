"""A folder of audio files as `--inputs`."""

import numpy as np
import pytest
import soundfile
import torch
import transformers

import weightsmith as ws
from weightsmith.onnx.runtime.samples import Samples
from weightsmith.onnx.runtime.sessions import Session
from weightsmith.sources.inputs import Inputs
from weightsmith.sources.source import open_source

EXTRACTOR = transformers.WhisperFeatureExtractor(feature_size=16, chunk_length=1)


def tone(hertz, rate=16_000, seconds=0.8):
    return 0.4 * np.sin(2 * np.pi * hertz * np.arange(int(rate * seconds)) / rate)


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whisper")
    sizes = {
        f"{side}_{x}": n
        for side in ("encoder", "decoder")
        for x, n in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 64))
    }
    tokens = {f"{each}_token_id": 1 for each in ("pad", "bos", "eos", "decoder_start")}
    config = transformers.WhisperConfig(
        vocab_size=60,
        d_model=32,
        num_mel_bins=16,
        max_source_positions=50,
        max_target_positions=40,
        **sizes,
        **tokens,
    )
    torch.manual_seed(0)
    transformers.WhisperForConditionalGeneration(config).save_pretrained(folder / "model")
    EXTRACTOR.save_pretrained(folder / "model")
    ws.export(folder / "model", f"{folder}/graphs/", cache=True)
    return folder / "graphs"


def test_files_of_any_rate_and_channels_give_the_extractors_features(whisper, tmp_path):
    soundfile.write(tmp_path / "a.wav", tone(440), 16_000, "FLOAT")
    soundfile.write(
        tmp_path / "b.FLAC", np.stack([2 * tone(440, 44_100), 0 * tone(440, 44_100)], 1), 44_100, "PCM_24"
    )
    soundfile.write(tmp_path / "c.wav", tone(900, seconds=2.5), 16_000)
    encoder = Session(open_source(whisper).model("encoder_model.onnx"))
    found = [each.feeds["input_features"] for each in Samples(Inputs(tmp_path), encoder).batches()]
    expected = EXTRACTOR(np.float32(tone(440)), sampling_rate=16_000, return_tensors="np").input_features
    assert len(found) == 5
    np.testing.assert_array_equal(found[0], expected)
    np.testing.assert_allclose(found[1][..., 5:75], expected[..., 5:75], atol=0.01)


def test_a_speech_model_quantises_from_audio_and_an_unreadable_file_is_named(whisper, tmp_path):
    (clips := tmp_path / "clips").mkdir()
    for number in range(8):
        soundfile.write(clips / f"{number}.wav", tone(200 + 150 * number), 16_000)
    (clips / "broken.wav").write_bytes(b"RIFF....")
    report = ws.quantize(whisper, f"{tmp_path}/int8/", precision="int8", inputs=clips)
    assert report.run.outputs[0].kl < 0.05
    assert "cannot be read: broken.wav" in " ".join(report.notes)
