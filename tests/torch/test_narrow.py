import copy

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from torch import nn

import weightsmith as ws
from weightsmith.torch import export_onnx, freeze, narrow, profile

IMAGES = torch.randn(3, 3, 16, 16, generator=torch.Generator().manual_seed(0))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.depthwise = nn.Conv2d(32, 64, 3, padding=1, groups=32, bias=False)
        self.norm, self.act = nn.BatchNorm2d(64), nn.PReLU(64)
        self.back, self.plain = nn.Conv2d(64, 32, 1), nn.InstanceNorm2d(32, affine=True)
        self.gamma = nn.Parameter(torch.rand(32))

    def forward(self, x):
        return x + self.gamma[:, None, None] * self.plain(self.back(self.act(self.norm(self.depthwise(x)))))


class Net(nn.Module):
    def __init__(self, middle=nn.Identity):
        super().__init__()
        self.stem, self.block = nn.Conv2d(3, 32, 3), Block()
        self.up = nn.ConvTranspose2d(32, 32, 2, 2)
        self.grouped, self.middle = nn.Conv2d(32, 64, 3, groups=2), middle()
        self.head = nn.Sequential(
            nn.Linear(64, 64, bias=False), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 7)
        )

    def forward(self, image):
        features = self.grouped(self.up(self.block(self.stem(image).relu())).relu())
        return self.head(self.middle(features.mean((2, 3))))


def made(*arguments):
    torch.manual_seed(0)
    model = Net(*arguments)
    model(IMAGES)  # so that the batch norms have statistics
    return model.eval()


def pruned(model, folder, example=IMAGES, **options):
    export_onnx(model, example, folder / "whole.onnx", **options)
    ws.prune(folder / "whole.onnx", folder / "slim.onnx", channels=True, sparsity=0.5, no_calibration=True)
    return folder / "slim.onnx"


def graph_output(path, images=IMAGES):
    session = onnxruntime.InferenceSession(path)
    return session.run(None, {session.get_inputs()[0].name: images.numpy()})[0]


@pytest.fixture(scope="module")
def slim(tmp_path_factory):
    return pruned(made(), tmp_path_factory.mktemp("narrow"))


def test_a_narrowed_module_computes_its_graph_and_has_the_sizes_of_its_tensors(slim):
    report = narrow(model := made(), slim)
    np.testing.assert_allclose(model(IMAGES).detach(), graph_output(slim), atol=1e-5)
    assert (
        report.parameters_after == sum(x.numel() for x in model.parameters()) < 0.4 * report.parameters_before
    )
    assert {"block.gamma", "block.act.weight", "head.0.weight"} < set(report.resized)
    depthwise, grouped = model.block.depthwise, model.grouped
    assert (depthwise.in_channels, depthwise.out_channels, depthwise.groups) == (16, 32, 16)
    assert (grouped.in_channels, grouped.out_channels, grouped.groups) == (16, 32, 2)
    assert (model.up.in_channels, model.head[3].in_features, model.block.norm.num_features) == (16, 32, 32)
    assert not model.training


def test_it_then_trains_freezes_profiles_saves_and_exports(slim, tmp_path):
    model = made()
    model.stem.requires_grad_(False)
    narrow(model, slim)
    optimizer, stem, losses = torch.optim.Adam(model.parameters(), 0.01), model.stem.weight.clone(), []
    for _ in range(10):
        losses.append(nn.functional.cross_entropy(model.train()(IMAGES), torch.arange(3)))
        optimizer.zero_grad(), losses[-1].backward(), optimizer.step()
    assert losses[-1] < losses[0] / 2
    assert torch.equal(model.stem.weight, stem)
    assert profile(model, IMAGES).macs < profile(made(), IMAGES).macs / 2
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "step.pt")
    narrow(fresh := made(), tmp_path / "step.pt")
    assert torch.equal(fresh(IMAGES), model.eval()(IMAGES))
    assert repr(fresh) == repr(model)
    export_onnx(fresh, IMAGES, tmp_path / "tuned.onnx")
    np.testing.assert_allclose(graph_output(tmp_path / "tuned.onnx"), model(IMAGES).detach(), atol=1e-4)
    freeze(fresh, ["block"])
    assert not fresh.block.gamma.requires_grad


def test_a_transformers_model_narrows_to_its_exported_folder(tmp_path):
    config = transformers.BertConfig(
        hidden_size=32, num_hidden_layers=1, num_attention_heads=2, vocab_size=50
    )
    (model := transformers.BertModel(config).eval()).save_pretrained(tmp_path / "bert")
    ws.export(tmp_path / "bert", f"{tmp_path}/whole/")
    ws.prune(tmp_path / "whole", f"{tmp_path}/slim/", channels=True, sparsity=0.5, no_calibration=True)
    assert narrow(model, tmp_path / "slim").max_error < 1e-5
    assert model.encoder.layer[0].intermediate.dense.weight.shape == (1536, 32)


def test_attention_and_conv1d_keep_their_own_layouts(tmp_path):
    torch.manual_seed(0)
    layer, tokens = nn.TransformerEncoderLayer(32, 2, 64, 0, batch_first=True).eval(), torch.randn(2, 5, 32)
    graph = pruned(layer, tmp_path, tokens)
    narrow(nn.DataParallel(layer), graph)
    np.testing.assert_allclose(layer(tokens).detach(), graph_output(graph, tokens), atol=1e-5)
    model = nn.Sequential(transformers.Conv1D(64, 32), nn.ReLU(), transformers.Conv1D(32, 64))
    (tmp_path / "other").mkdir()
    narrow(model, graph := pruned(model, tmp_path / "other", tokens[0]))
    np.testing.assert_allclose(model(tokens[0]).detach(), graph_output(graph, tokens[0]), atol=1e-5)


class Viewing(nn.Module):
    def forward(self, x):
        return x.view(-1, 64)


class Scaling(nn.Module):
    def forward(self, x):
        return x / int(x.shape[1])


@pytest.mark.parametrize(
    ("middle", "said"),
    [(Viewing, r"'middle' \(Viewing\) .* fails"), (Scaling, r"'middle' \(Scaling\) .* makes the output")],
)
def test_a_width_that_is_hard_coded_is_named_and_the_module_is_left_as_it_was(tmp_path, middle, said):
    graph, before = pruned(model := made(middle), tmp_path), copy.deepcopy(model)
    parameters = list(model.parameters())
    with pytest.raises(ws.CheckError, match=said):
        narrow(model, graph)
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert repr(model) == repr(before)
    assert torch.equal(model(IMAGES), before(IMAGES))


def test_another_model_a_folded_graph_and_half_a_checkpoint_are_refused(slim, tmp_path):
    with pytest.raises(ws.WeightsmithError, match="has none of the module's tensors"):
        narrow(nn.ModuleDict({"other": nn.Linear(2, 2)}), slim)
    with pytest.raises(ws.CheckError, match=r"lacks .*block\.norm.*without --simplify"):
        narrow(made(), pruned(made(), tmp_path, simplify=True))
    torch.save(dict(list(made().state_dict().items())[2:]), tmp_path / "part.pt")
    with pytest.raises(ws.WeightsmithError, match=r"lacks .*stem\.weight"):
        narrow(made(), tmp_path / "part.pt")


def test_a_size_that_only_a_stride_lets_vary_is_fixed_so_that_channels_can_go(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 32, 3, 8, 1), nn.ReLU(), nn.Flatten(), nn.Linear(128, 10)).eval()
    narrow(model, slim := pruned(model, tmp_path), inputs=IMAGES)
    assert model[3].in_features == 64
    np.testing.assert_allclose(model(IMAGES).detach(), graph_output(slim), atol=1e-5)
