"""What a store saves: on a family of real models, on a real training run, and how its upkeep scales.

    python benchmarks/store.py family --work scratch
    python benchmarks/store.py run --text text.txt --work scratch
    python benchmarks/store.py scaling --work scratch
    python benchmarks/store.py upkeep --work scratch

The deviation is the distance of a resumed run from the undisturbed one, over how far that travelled.
"""

import argparse
import shutil
import time
from pathlib import Path

import numpy as np
from measuring import print_table

import weightsmith as ws
from weightsmith.sources.kinship import choose_bases
from weightsmith.sources.sketch import Sketch
from weightsmith.sources.source import open_source

FAMILY = "distilbert/distilbert-base-uncased", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
CHECKPOINTS, APART, RESUMED = 20, 10, 50


def share(store: Path, packed: Path, **options: object) -> float:
    report = ws.run_batch("pack", store, packed, **options)
    assert not report.failures, report.failures
    return report.output_bytes / report.source_bytes


def family(args: argparse.Namespace) -> None:
    from huggingface_hub import hf_hub_download

    (store := args.work / "family").mkdir(parents=True)
    base, tuned = (hf_hub_download(name, "model.safetensors") for name in FAMILY)
    for name, path in {"b": tuned, "c": base, "d": base}.items():
        shutil.copyfile(path, store / f"{name}.safetensors")
    ws.convert(tuned, store / "a.safetensors", dtype="bfloat16")
    rows = [
        [flag, f"{share(store, args.work / f'family-{flag}', auto_base=flag):.1%}"] for flag in (False, True)
    ]
    print_table(["--auto-base", "size"], rows)


def flattened(weights: dict[str, np.ndarray]) -> np.ndarray:
    return np.concatenate([weights[name].ravel() for name in sorted(weights)])


def train(text: Path, output: Path, steps: int, start: Path | None = None) -> np.ndarray:
    """A Llama of 0.9 M weights on the text's bytes, by transformers' Trainer. Returns its last weights."""
    import torch
    import transformers as tf

    tf.set_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 4, "num_attention_heads": 4}
    model = tf.LlamaForCausalLM(tf.LlamaConfig(vocab_size=256, **sizes))
    windows = torch.tensor(list(text.read_bytes()[: 64 * 4096])).unfold(0, 64, 64)
    settings = tf.TrainingArguments(
        output,
        max_steps=steps,
        learning_rate=1e-3,
        lr_scheduler_type="constant",
        save_strategy="no" if start else "steps",
        save_steps=APART,
        disable_tqdm=True,
        use_cpu=True,
    )
    trainer = tf.Trainer(
        model, settings, train_dataset=[{"input_ids": each, "labels": each} for each in windows]
    )
    trainer.remove_callback(tf.PrinterCallback)
    trainer.train(start and str(start))
    return flattened({name: each.numpy() for name, each in model.state_dict().items()})


def run(args: argparse.Namespace) -> None:
    folder, steps = args.work / "run", [APART * (n + 1) for n in range(CHECKPOINTS)]
    if not folder.exists():
        train(args.text, folder, steps[-1])
    names, base, by_hand = [f"checkpoint-{step}" for step in steps], None, 0
    for name in names:
        report = ws.pack(folder / name, args.work / "by-hand" / f"{name}.wsz", base=base, force=True)
        base, by_hand = report.output, by_hand + report.output_bytes
    size, tried = (
        sum(path.stat().st_size for path in folder.glob("*/*")),
        (0, CHECKPOINTS // 2 - 1, CHECKPOINTS - 1),
    )

    def resumed(start: Path, number: int) -> np.ndarray:
        return train(args.text, args.work / "resumed", steps[number] + RESUMED, start)

    ends = {n: resumed(folder / names[n], n) for n in tried}
    rows = [["a chain by hand", f"{by_hand / size:.2%}", *"-" * len(tried)]]
    for number, options in enumerate(
        [{}, {"optimizer_bits": 4.5}, {"optimizer_bits": 4.5, "bits": args.bits}]
    ):
        shutil.rmtree(packed := args.work / f"packed-{number}", ignore_errors=True)
        rows.append([options or "lossless", f"{share(folder, packed, auto_base=True, **options):.2%}"])
        for n in tried:
            start = Path(ws.unpack(packed / f"{names[n]}.wsz").output)
            travelled = np.linalg.norm(ends[n] - flattened(ws.load(folder / names[n] / "model.safetensors")))
            rows[-1].append(
                f"{np.linalg.norm(resumed(start, n) - ends[n]) / travelled:.4f}" if options else "-"
            )
    print_table(["packed", "size", *(f"deviation from step {steps[n]}" for n in tried)], rows)


def scaling(args: argparse.Namespace) -> None:
    """Half of the models are one family, and the rest are families of five."""
    rng, rows, paths = np.random.default_rng(0), [], []
    first = rng.normal(size=(8, 16, 16))
    for number in range(10_000):
        root = first if number % 2 else np.random.default_rng(number // 10).normal(size=first.shape)
        weights = np.float32(root + 0.01 * rng.normal(size=root.shape))
        paths.append(args.work / f"many/{number}.safetensors")
        ws.save({f"layers.{n}.weight": each for n, each in enumerate(weights)}, paths[-1], force=True)
    for count in (1_000, 10_000):
        start = time.process_time()
        bases = choose_bases({str(path): Sketch.of(open_source(path)) for path in paths[:count]}, {})
        rows.append(
            [count, f"{time.process_time() - start:.1f}", list(bases.values()).count(None), 1 + count // 10]
        )
    print_table(["models", "seconds", "with no base", "families"], rows)


def upkeep(args: argparse.Namespace) -> None:
    """Replacing every archive and removing half, in a run, and among models that share one base."""

    def seconds(is_run: bool, count: int) -> list[float]:
        shutil.rmtree(folder := args.work / "upkeep", ignore_errors=True)
        rng, models, packed = np.random.default_rng(0), folder / "models", folder / "packed"
        weights = first = rng.normal(size=(4, 64, 64))
        for number in range(count):
            weights = (weights if is_run else first) + bool(number) * rng.normal(size=first.shape) / 1000
            tensors = {f"layers.{n}.weight": np.float32(each) for n, each in enumerate(weights)}
            ws.save(tensors, models / f"{number:05}.safetensors")
        share(models, packed, auto_base=True)
        start = time.process_time()
        share(models, packed, auto_base=True, scale=1 << 16, force=True)
        middle = time.process_time()
        ws.remove(sorted(packed.glob("*.wsz"))[::2])
        return [middle - start, time.process_time() - middle]

    rows = []
    for shape in ("run", "one base"):
        costs = zip(*(seconds(shape == "run", count) for count in (100, 1000)), strict=True)
        rows.append([shape, *(f"{small:.1f}, {large:.1f} ({large / small:.1f}x)" for small, large in costs)])
    print_table(["100 and 1,000 models", "CPU seconds for --force", "to remove half"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=["family", "run", "scaling", "upkeep"])
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--text", type=Path)
    parser.add_argument("--bits", type=float, default=7)
    args = parser.parse_args()
    {"family": family, "run": run, "scaling": scaling, "upkeep": upkeep}[args.part](args)


if __name__ == "__main__":
    main()
