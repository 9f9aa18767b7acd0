"""The text that a model is calibrated on: a file's, or its own."""

import gzip
import json

import numpy as np
import pytest
import torch
import transformers as tf

import weightsmith as ws
from tests.torch.test_blockwise import saved
from tests.torch.tiny_language_model import WORDS, save_language_model, save_text
from weightsmith.sources.pretrained import open_pretrained
from weightsmith.sources.source import open_source
from weightsmith.steps.texts import GraphText
from weightsmith.text.corpus import Corpus
from weightsmith.text.sampler import draw_from_nucleus
from weightsmith.text.windows import calibration_mix, evaluation_windows
from weightsmith.torch import writers
from weightsmith.torch.language import LanguageModel
from weightsmith.torch.pretrained import builder_for

TEMPLATE = (
    "{% for m in messages %}{{ 'w90' if m.role == 'user' else 'w91' }} {{ m.content }} w2 {% endfor %}"
    "{% if add_generation_prompt %}w91{% endif %}"
)


@pytest.fixture
def folder(tmp_path):
    return save_language_model(tmp_path / "model", torch.bfloat16)


def writer_of(folder, template=None):
    with builder_for(open_pretrained(open_source(folder))) as builder:
        model = LanguageModel.of(builder, torch.device("cpu"))
        tokenizer = builder.tokenizer()
    tokenizer.chat_template = template
    return writers.ModuleWriter(model, tokenizer)


def tokens_of(folder, path, template=None, tokens=1000):
    mix = calibration_mix(Corpus(path, blend=False), writer_of(folder, template), tokens)
    return np.hstack(mix.read)[0].tolist()


def samples_of(folder, tokens=64 * 24, template=None):
    return torch.from_numpy(writer_of(folder, template).write(tokens))


@pytest.mark.parametrize("name", ["a.jsonl", "a.txt"])
@pytest.mark.parametrize(
    ("encoding", "newline"),
    [("utf-8", "\n"), ("utf-8-sig", "\r\n\r\n"), ("utf-16", "\r\n"), ("utf-32", "\r")],
)
def test_json_lines_give_their_text_and_their_chats(folder, tmp_path, name, encoding, newline):
    chat = [{"role": "user", "content": "w5"}, {"role": "assistant", "content": "w6 w7"}]
    lines = [{"id": "w50", "text": " ".join(WORDS[:40])}, {"text": ""}, {"messages": chat}]
    (tmp_path / name).write_text(newline + newline.join(map(json.dumps, lines)), encoding)
    assert tokens_of(folder, tmp_path / name, TEMPLATE) == [*range(40), 90, 5, 2, 91, 6, 7, 2]


def test_a_long_file_of_json_lines_is_sampled_all_through(folder, tmp_path):
    rows = np.random.default_rng(0).integers(15, size=(30_000, 20)) + np.arange(30_000)[:, None] // 5000 * 15
    lines = (json.dumps({"text": " ".join(WORDS[token] for token in row)}) for row in rows.tolist())
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    assert {token // 15 for token in tokens_of(folder, tmp_path / "a.jsonl", tokens=4096)} == set(range(6))


PROSE = " ".join(WORDS)
EMPTY_CHAT = json.dumps({"messages": [{"role": "user", "content": ""}]})
NO_TEXT = {
    "empty": (b"", "blank"),
    "whitespace": (b" \n\t" * 999, "blank"),
    "empty fields": (b'{"text": "", "body": "w1"}\n' * 999, "`text` or `messages` is empty"),
    "empty chats": (f"{EMPTY_CHAT}\n".encode() * 999, "`text` or `messages` is empty"),
    "UTF-16 with no mark": (PROSE.encode("utf-16-le"), "UTF-16 with no byte-order mark"),
    "NULs": (bytes(9999), "NUL bytes"),
    "escaped NULs": (json.dumps({"text": "\0" * 999}).encode(), "unprintable"),
    "binary": (np.random.default_rng(0).bytes(9999), "not UTF-8"),
    "pointer": (b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 9\n", "git lfs pull"),
    "page": (f"<!DOCTYPE html><p>{PROSE}".encode(), "web page"),
    "gzip": (gzip.compress(PROSE.encode()), "Decompress"),
    "Parquet": (b"PAR1\x15\x04" + PROSE.encode(), "Parquet"),
    "one token": (b"w7 " * 9999, "repeats the same few"),
    "one line": (b"w1 w2 w3 w4 w5 w6 w7 w8 w9\n" * 999, "repeats the same few"),
    "unknown words": (" ".join(f"x{number}" for number in range(999)).encode(), "repeats the same few"),
    "a few tokens": (b"w1 w2 w3", "only 3 tokens"),
}


@pytest.mark.parametrize("kind", NO_TEXT)
def test_what_is_no_text_is_refused_with_the_cause(folder, tmp_path, kind):
    data, cause = NO_TEXT[kind]
    (tmp_path / "text").write_bytes(data)
    corpus, writer = Corpus(tmp_path / "text"), writer_of(folder, TEMPLATE)
    with pytest.raises(ws.WeightsmithError, match=cause):
        calibration_mix(corpus, writer, 1024)
    for evaluated in (corpus, corpus.split()[1]):
        with pytest.raises(ws.WeightsmithError, match=cause):
            evaluation_windows(evaluated, writer)


def test_one_passage_over_and_over_is_never_all_that_a_model_is_calibrated_on(folder, tmp_path):
    (tmp_path / "text").write_text(f"{PROSE}\n" * 50)
    with pytest.raises(ws.WeightsmithError, match="too little to calibrate on alone"):
        tokens_of(folder, tmp_path / "text")


@pytest.mark.parametrize(
    ("count", "copies", "is_tail", "label", "read"),
    [
        (128, 1, False, "{}", 128),
        (64, 1, False, "{}, and the model's own samples", 64),
        (20_000, 1, True, "the last 10% of {}", 1984),
        (1300, 1, True, "the last 10% of {}, and the model's own samples", 128),
        (100, 1, True, "the model's own samples", 0),
        (5000, 4, True, "the model's own samples", 0),
    ],
)
def test_too_little_new_text_is_made_up_for_evaluation(folder, tmp_path, count, copies, is_tail, label, read):
    save_text(text := tmp_path / "text", count)
    text.write_text(f"{text.read_text()}\n" * copies)
    used, windows = evaluation_windows(
        Corpus(text).split()[1] if is_tail else Corpus(text), writer_of(folder)
    )
    rows = [" ".join(WORDS[token] for token in row[1:]) for window in windows for row in window]
    assert str(used) == label.format(text)
    assert 64 * sum(row in text.read_text() for row in rows) == pytest.approx(read, abs=read and 64)
    assert 64 * len(rows) == pytest.approx(4096 if "own" in label else read, abs=64)


def test_evaluation_and_calibration_draw_different_samples(folder):
    writer = writer_of(folder)
    fitted = np.vstack(calibration_mix(Corpus(), writer, 4096).windows(writer))
    evaluated = np.vstack(evaluation_windows(Corpus(), writer)[1])
    assert not set(map(tuple, fitted[:, :8].tolist())) & set(map(tuple, evaluated[:, :8].tolist()))


def test_a_comparison_says_that_its_text_was_made_up(folder, tmp_path):
    save_text(tmp_path / "text", 40)
    report = ws.compare(folder, folder, text=tmp_path / "text")
    assert report.run.tokens > 4000
    assert "and the model's own samples" in " ".join(report.notes)


def test_a_model_that_cannot_write_is_not_evaluated_on_a_handful_of_tokens(tmp_path):
    save_text(tmp_path / "text", 100)
    with pytest.raises(ws.WeightsmithError, match="Nothing is left to evaluate on"):
        evaluation_windows(Corpus(tmp_path / "text").split()[1], writer_of(saved(tmp_path / "model", "t5")))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"prompt": "w1"}', "neither"),
        ('{"text": null}', "neither"),
        ('{"text": "w1', "not JSON"),
        ('{"messages": [{"role": "user", "content": "w1"}]}', "no chat template"),
    ],
)
def test_a_line_that_holds_no_text_is_named(folder, tmp_path, line, message):
    (tmp_path / "a.jsonl").write_text(f'{{"text": "w1 w2"}}\n\n{line}\n')
    with pytest.raises(ws.WeightsmithError, match=f"Line 3 of .*{message}"):
        tokens_of(folder, tmp_path / "a.jsonl")


def test_samples_are_as_likely_as_the_model_says(folder):
    texts = samples_of(folder)
    model = tf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    chances = model(texts).logits[:, :-1].softmax(-1)
    is_drawn = texts[:, :-1] != model.generation_config.eos_token_id
    found = chances.gather(2, texts[:, 1:, None])[..., 0][is_drawn].mean().item()
    assert found == pytest.approx(chances.square().sum(-1)[is_drawn].mean().item() / 0.95, rel=0.06)
    assert found > 1.2 / len(WORDS)
    assert len(set(texts[:, 0].tolist())) > 12


def test_tokens_outside_the_nucleus_are_all_but_never_drawn():
    rng, odds = np.random.default_rng(0), np.float32([5, 3, 1.6, 0.4])
    drawn = [draw_from_nucleus(odds, rng) for _ in range(20_000)]
    np.testing.assert_allclose(
        np.bincount(drawn, minlength=4) / 20_000, np.array([0.5, 0.3, 0.16, 0]) / 0.96, atol=0.01
    )


def test_weights_that_do_not_fit_are_streamed_to_the_same_samples(folder, monkeypatch, notes):
    held = samples_of(folder, 256)
    monkeypatch.setattr(writers, "_memory_budgets", lambda *_: (0, 1e9))
    assert samples_of(folder, 256).equal(held)
    monkeypatch.undo()
    monkeypatch.setattr(writers, "free_memory", lambda device: 1000)
    writer_of(folder).write(64)
    assert "--no-blend is much faster" in " ".join(notes)


def test_some_samples_are_chats_in_which_the_model_writes_both_turns(folder):
    texts = samples_of(folder, 64 * 160, TEMPLATE).tolist()
    chats = texts[3::4]
    assert all(chat[0] == 90 for chat in chats)
    ended = [chat for chat in chats if 2 in chat[:-1]]
    assert ended
    assert all(chat[chat.index(2) + 1] == 91 for chat in ended)


def test_with_no_text_a_model_calibrates_on_its_own_and_gives_the_same_file_again(folder, tmp_path):
    first, second = (ws.calibrate(folder, tmp_path / name, tokens=1024) for name in "ab")
    assert (first.tokens, first.unreached) == (1024, [])
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    assert second.samples == 16


@pytest.mark.parametrize(
    ("family", "flags", "own"),
    [("llama", [], 512), ("llama", ["--blend"], 512), ("llama", ["--no-blend"], 0), ("t5", [], 0)],
)
def test_text_is_blended_where_the_model_can_write(cli, tmp_path, family, flags, own):
    save_text(text := tmp_path / "text", 128)
    folder = saved(tmp_path / "model", family)
    report = cli("calibrate", folder, "--text", text, "--tokens", 1024, "--json", *flags).json
    assert report["tokens"] == 128 + own
    assert report["data"] == str(text) + ", and the model's own samples" * bool(own)


def test_a_model_that_cannot_write_refuses_to_blend(tmp_path):
    save_text(tmp_path / "text", 128)
    with pytest.raises(ws.WeightsmithError, match="Leave out --blend"):
        ws.calibrate(saved(tmp_path / "model", "albert"), text=tmp_path / "text", blend=True)


def test_a_graph_writes_what_its_module_does_and_is_evaluated_on_the_text_alone(tmp_path):
    folder = save_language_model(tmp_path / "wide")
    source = open_source(ws.export(folder, cache=True).output)
    graph, tokenizer = source.model(), tf.AutoTokenizer.from_pretrained(folder)
    written = writers.GraphWriter(graph, tokenizer, tf.AutoConfig.from_pretrained(folder), 1).write(256)
    assert (written == writer_of(folder).write(256)).mean() > 0.9
    save_text(text := tmp_path / "text", 12_000)
    _, inputs = GraphText(open_pretrained(source), False, None).to_split(Corpus(text, tokens=1024))
    rows = [" ".join(WORDS[token] for token in each["input_ids"].numpy()[0, 1:]) for each in inputs.made]
    assert [row in text.read_text() for row in rows] == [True] * 8 + [False] * 8 + [True] * inputs.held_out
    report = ws.calibrate(source.label, tmp_path / "s", text=text, tokens=256)
    assert (report.tokens, report.data) == (256, f"{text}, and the model's own samples")


@pytest.mark.parametrize("family", ["t5", "albert"])
def test_a_model_that_cannot_write_asks_for_text(cli, tmp_path, family):
    outcome = cli("calibrate", saved(tmp_path / "model", family))
    assert (outcome.status, "--text FILE" in outcome.stderr) == (1, True)
