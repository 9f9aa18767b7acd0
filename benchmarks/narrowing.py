"""Prune, narrow and fine-tune a small CNN on scikit-learn's handwritten digits, beside Torch-Pruning.

python benchmarks/narrowing.py [--sparsity 0.5] [--seeds 3]
"""

import argparse
import copy
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
import torch_pruning
from measuring import print_table
from sklearn.datasets import load_digits
from torch import nn

import weightsmith as ws
from weightsmith.torch import export_onnx, narrow

TRAINED, EPOCHS, TUNED_EPOCHS = 1000, 20, 10
Data = tuple[torch.Tensor, torch.Tensor]


def network() -> nn.Module:
    def block(inputs: int, outputs: int, stride: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]

    blocks = *block(1, 32, 1), *block(32, 64, 2), *block(64, 64, 1)
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))


def train(model: nn.Module, data: Data, epochs: int) -> nn.Module:
    batches = [batch for _ in range(epochs) for batch in torch.randperm(len(data[0])).split(50)]
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=len(batches))
    for batch in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model.train()(data[0][batch]), data[1][batch]).backward()
        optimizer.step()
        schedule.step()
    return model.eval()


def ours(model: nn.Module, images: torch.Tensor, sparsity: float, calibrates: bool) -> None:
    with tempfile.TemporaryDirectory() as folder:
        whole, slim, inputs = (Path(folder, name) for name in ("whole.onnx", "slim.onnx", "inputs.npz"))
        np.savez(inputs, **{export_onnx(model, images[:2], whole).inputs[0].name: images[:400].numpy()})
        data = {"inputs": inputs} if calibrates else {"no_calibration": True}
        ws.prune(whole, slim, channels=True, sparsity=sparsity, **data)
        narrow(model, slim)


def theirs(model: nn.Module, images: torch.Tensor, sparsity: float) -> None:
    importance = torch_pruning.importance.GroupMagnitudeImportance()
    options = {"pruning_ratio": sparsity, "ignored_layers": [model[-1]], "round_to": 8}
    torch_pruning.pruner.BasePruner(model, images[:2], importance, **options).step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--sparsity", type=float, default=0.5)
    parser.add_argument("--seeds", type=int, default=3)
    args, digits, found = parser.parse_args(), load_digits(), defaultdict(list)
    images, labels = torch.tensor(digits.images[:, None] / 16).float(), torch.tensor(digits.target)
    methods = {
        "Torch-Pruning": lambda model: theirs(model, seen[0], args.sparsity),
        "Weightsmith, --no-calibration": lambda model: ours(model, seen[0], args.sparsity, False),
        "Weightsmith, --inputs": lambda model: ours(model, seen[0], args.sparsity, True),
    }

    def figures(model: nn.Module) -> list[float]:
        right = (model.eval()(images[test]).argmax(1) == labels[test]).float().mean().item()
        return [sum(each.numel() for each in model.parameters()), 100 * right]

    for seed in range(args.seeds):
        torch.manual_seed(seed)
        own, test = torch.randperm(len(images)).tensor_split([TRAINED])
        original = train(network(), seen := (images[own], labels[own]), EPOCHS)
        found["unpruned"].append([*figures(original), np.nan])
        for name, prune in methods.items():
            prune(model := copy.deepcopy(original))
            found[name].append([*figures(model), figures(train(model, seen, TUNED_EPOCHS))[1]])
    rows = [[name, *(f"{each:,.1f}" for each in np.mean(runs, axis=0))] for name, runs in found.items()]
    print_table(["", "parameters", "top-1, %", "after fine-tuning"], rows)


if __name__ == "__main__":
    main()
