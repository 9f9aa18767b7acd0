import itertools
import random
import struct

import numpy as np
import pytest

import weightsmith as ws
from weightsmith.core.tensor import ArrayTensor
from weightsmith.jobs.convert.renamer import apply_rules
from weightsmith.jobs.convert.rules import load_rules

GRID = np.arange(24, dtype=np.float32).reshape(6, 4)
LAYER = ['from = "h.{n}.a"\nto = "L{n}.a"', 'from = "h.{n}.b"\nto = "L{n}.b"']
CPM_LAYER = [
    ("self_att.layernorm_before_attention", "ln_attn", "input_layernorm"),
    *((f"self_att.self_attention.project_{x}", f"attn.project_{x}", f"self_attn.{x}_proj") for x in "qkv"),
    ("self_att.self_attention.attention_out", "attn.attn_out", "self_attn.o_proj"),
    ("ffn.layernorm_before_ffn", "ln_ff", "post_attention_layernorm"),
    ("ffn.ffn.w_in.w_0", "ff.w_in", "mlp.gate_proj"),
    ("ffn.ffn.w_in.w_1", "ff.w_gated", "mlp.up_proj"),
    ("ffn.ffn.w_out", "ff.w_out", "mlp.down_proj"),
]


@pytest.fixture(scope="module")
def rename(tmp_path_factory):
    path = tmp_path_factory.mktemp("rules") / "rules.toml"

    def run(rules, arrays, encoding="utf-8"):
        path.write_text("".join(f"[[rule]]\n{rule}\n" for rule in rules), encoding)
        arrays = arrays if isinstance(arrays, dict) else dict.fromkeys(arrays.split(), GRID)
        renamed, _ = apply_rules(load_rules(path), {name: ArrayTensor(a) for name, a in arrays.items()})
        return {name: tensor.numpy() for name, tensor in renamed.items()}

    return run


def cpm_model(folder, head):
    """Writes 11 layers in alphabetical order, and returns each tensor's three names and its values."""
    names = [("input_embedding", "input_embedding", "model.embed_tokens")]
    names += [("lm_head",) * 3] * head + [("encoder.output_layernorm", "output_layernorm", "model.norm")]
    for n in range(11):
        names += [
            (f"encoder.layers.{n}.{a}", f"layers.{n}.{b}", f"model.layers.{n}.{c}") for a, b, c in CPM_LAYER
        ]
    rows = [(*(f"{name}.weight" for name in row), GRID + n) for n, row in enumerate(names)]
    np.savez(folder / "in.npz", **{row[0]: row[3] for row in sorted(rows)})
    return rows


@pytest.mark.parametrize("head", [True, False])
def test_cpm9g_writes_libcpms_names_in_its_order(tmp_path, head):
    rows = cpm_model(tmp_path, head)
    ws.convert(tmp_path / "in.npz", tmp_path / "out.ckpt", rename="cpm9g", format="cpm")
    expected = struct.pack("<I", len(rows))
    for _, name, _, values in rows:
        expected += struct.pack(f"<I{len(name)}sB2IIB", len(name), name.encode(), 2, 6, 4, 48, 1)
        expected += values.astype("<f2").tobytes()
    assert (tmp_path / "out.ckpt").read_bytes() == expected


def test_a_printed_preset_works_as_a_rule_file(cli, tmp_path):
    rows = cpm_model(tmp_path, head=True)
    (tmp_path / "mine.toml").write_text(cli("convert", "--show-rules", "cpm9g-hf").stdout)
    cli("convert", tmp_path / "in.npz", "-o", tmp_path / "out.npz", "--rename", tmp_path / "mine.toml")
    np.testing.assert_equal(dict(np.load(tmp_path / "out.npz")), {row[2]: row[3] for row in rows})


def test_the_first_rule_that_covers_a_name_takes_it(rename):
    rules = ['from = "h.0.b"\nto = "first"', *LAYER, 'drop = "cache"', 'from = "**"\nto = "rest.**"']
    result = rename(rules, "x.y h.1.b h.1.a h.0.cache.k h.0.b h.0.a")
    assert list(result) == ["first", "L0.a", "L1.a", "L1.b", "rest.x.y"]


def test_each_stack_has_its_own_depth(rename):
    rules = [
        'from = "s.{n}.e.{m}"\nto = "{n}e{m}"',
        'from = "s.{n}.z"\nto = "{n}z"',
        'from = "d.{n}"\nto = "d{n}"',
    ]
    result = rename(rules, "d.0 s.1.z s.1.e.0 s.0.z s.0.e.1 s.0.e.0")
    assert list(result) == ["0e0", "0e1", "0z", "1e0", "1z", "d0"]


def test_a_wildcard_may_stand_for_stacks_of_different_depths(rename):
    assert len(rename(['from = "*.{n}.*"\nto = "*_{n}_*"'], "encoder.0.w encoder.1.w decoder.0.w")) == 3


def test_split_join_and_transpose_agree_with_numpy(rename):
    rules = [
        'from = "qkv.*"\nto = ["q.*", "k.*", "v.*"]\nshares = [4, 1, 1]\ntranspose = true',
        'from = ["gate", "up"]\nto = "fused"\naxis = -1',
        'from = "conv"\nto = "conv"\ntranspose = [2, 0, 1]',
    ]
    cube = GRID.reshape(2, 3, 4)
    result = rename(rules, {"qkv.w": GRID, "up": -GRID[:, :1], "gate": GRID, "conv": cube})
    expected = {"q.w": GRID[:4].T, "k.w": GRID[4:5].T, "v.w": GRID[5:].T}
    expected |= {"fused": np.hstack([GRID, -GRID[:, :1]]), "conv": cube.transpose(2, 0, 1)}
    np.testing.assert_equal(result, expected)


@pytest.mark.parametrize(
    ("rules", "names", "message"),
    [
        (LAYER, "h.0.a h.0.b extra", "no rule .* covers 'extra'"),
        (LAYER, "h.0.a h.0.b h.1.a", "need 'h.1.b'"),
        (LAYER, "h.0.a h.0.b h.2.a h.2.b", "need 'h.1.a', 'h.1.b'"),
        (['from = "h.{n}.**"\nto = "{n}.**"'], "h.0.a h.0.x.b h.1.a", "need 'h.1.x.b'"),
        (['from = "x.*"\nto = "*"', 'from = "a"\nto = "a"'], "a", r"need 'x\.\*'"),
        (LAYER, "h.999999999.a", "need 'h.0.a', .* and more"),
        (['from = "*.w"\nto = "w"'], "a.w b.w", "both 'a.w' and 'b.w' to 'w'"),
        (['from = ["a", "b"]\nto = "c"\noptional = true'], "a", "need 'b'"),
        (['from = "a"\nto = ["b", "c"]\nshares = [3, 1]'], "a", "'a' .* does not split"),
        (['from = "a"\nto = ["b", "c"]\naxis = 2'], "a", "no axis 2"),
        (['from = "a"\nto = "b"\ntranspose = [0, 2, 1]'], "a", "cannot be transposed"),
        (['from = ["a", "b"]\nto = "c"'], {"a": GRID, "b": GRID.T}, "cannot be joined"),
        (['form = "a"\nto = "b"'], "a", "rule 1: 'form' is not a field. Did you mean 'from'"),
        (['from = "a.{n}"\nto = "b.{m}"'], "a.0", "same blanks"),
        (['from = "a.{"\nto = "b"'], "a", "not a name"),
        (['from = "a"'], "a", "needs `to`"),
        (['from = "a"\ndrop = true'], "a", "`drop` stands alone"),
        (["from = a"], "a", "not valid TOML.*line 2"),
        ([], "a", r"must hold \[\[rule\]\]"),
    ],
)
def test_rules_that_do_not_fit_say_where(rename, rules, names, message):
    with pytest.raises(ws.WeightsmithError, match=message):
        rename(rules, names)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_rule_files_read_as_windows_saves_them(rename, encoding):
    assert list(rename(['from = "a"\nto = "é"'], "a", encoding)) == ["é"]


FUZZED = {"a": GRID, "b.0": GRID + 100, "b.1": GRID + 200}
# Sound rules for "a" and for the layers "b.N", each with what NumPy makes of those tensors.
SOUND_RULES = [
    [
        ('from = "a"\nto = "x"', {"x": GRID}),
        ('from = "a"\nto = "x"\ntranspose = true', {"x": GRID.T}),
        ('from = "a"\nto = ["x", "y"]\nshares = [1, 2]', {"x": GRID[:2], "y": GRID[2:]}),
        ('from = "a"\nto = ["x", "y"]\naxis = -1', {"x": GRID[:, :2], "y": GRID[:, 2:]}),
        ('drop = "a"', {}),
    ],
    [
        ('from = "b.{n}"\nto = "{n}.c"', {"0.c": GRID + 100, "1.c": GRID + 200}),
        ('from = "b.*"\nto = "c_*"\ntranspose = [1, 0]', {"c_0": GRID.T + 100, "c_1": GRID.T + 200}),
        ('from = ["b.1", "b.0"]\nto = "c"', {"c": np.vstack([GRID + 200, GRID + 100])}),
    ],
]
LIKELY_VALUES = {
    "from": ['"a"', '"b.*"', '"**"'],
    "to": ['"z"', '"z.{n}"', '["y", "z"]'],
    "optional": ["true", "false"],
    "transpose": ["true", "false", "[0, 1]"],
    "axis": ["0", "1", "-1"],
    "shares": ["[1]", "[1, 1]"],
}
ODD_VALUES = ["true", "-1", "1", "1.5", "{}", "[]", "[1, 0]", "[1, 2]", '["a", "b.0"]', '"**"', '"b.{n}"']


@pytest.mark.parametrize("rules", list(itertools.product(*SOUND_RULES)))
def test_sound_rule_files_give_what_numpy_does(rename, rules):
    (first, expected), (second, more) = rules
    np.testing.assert_equal(rename([first, second], FUZZED), expected | more)


def test_a_garbled_rule_file_is_refused_or_keeps_each_value_once(rename):
    chance, accepted, files = random.Random(0), 0, 600
    for _ in range(files):
        rules = [chance.choice(choices)[0] for choices in SOUND_RULES]
        field, which = chance.choice(list(LIKELY_VALUES)), chance.randrange(len(rules))
        name = "".join(chance.choices("ab.*{n}0", k=chance.randrange(6)))
        value = chance.choice(
            LIKELY_VALUES[field] if chance.random() < 0.7 else [*ODD_VALUES, *[f'"{name}"'] * 5]
        )
        kept = [line for line in rules[which].splitlines() if not line.startswith(field)]
        rules[which] = "\n".join([*kept, f"{field} = {value}"])
        try:
            result = rename(rules, FUZZED)
        except ws.WeightsmithError:
            continue
        accepted += 1
        dropped = ["a"] if rules[0].startswith("drop") else []
        expected = [array for name, array in FUZZED.items() if name not in dropped]
        values = [np.sort(np.concatenate(list(arrays), axis=None)) for arrays in (result.values(), expected)]
        np.testing.assert_array_equal(*values, err_msg=str(rules))
    assert files / 5 < accepted < files, accepted
