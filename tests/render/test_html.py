import json
import math
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from playwright.sync_api import expect
from safetensors.numpy import save_file

import weightsmith as ws
from tests.render.browser import chromium, opened
from tests.storage.fixtures import require_program
from weightsmith.batch.runner import run_batch
from weightsmith.core.errors import MissingExtraError, OutputError
from weightsmith.render.html import write_page
from weightsmith.render.html.charts import Axis, Measure, by_layer, histogram
from weightsmith.render.html.treemap import Leaf, treemap

PLAIN = Measure(Axis("size"), str)
MARKUP = '<b>x</b><a href="//h">&lt;%{x}$x$</script><img src=x><!--'


@pytest.fixture(scope="module")
def browser():
    with chromium(require_program("chromium", "Debian's chromium")) as browser:
        yield browser


def make_model(path, names=None):
    random = np.random.default_rng(0)
    names = names or [f"layers.{n}.{part}.weight" for n in range(12) for part in ("up", "down")]
    path.parent.mkdir(exist_ok=True)
    shapes = {name: (16 * (1 + number), 64) for number, name in enumerate(names)}
    save_file({name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}, path)
    return path


def page_of(report, folder):
    write_page(report, folder / "page.html")
    return folder / "page.html"


def data_of(path):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', path.read_text("utf-8"))[1])


JOBS = {
    "inspect": (lambda m: ws.inspect(m, stats=True), "Spread by layer"),
    "pack": (lambda m: ws.pack(m, scale=64), "Error by layer"),
    "compare": (lambda m: ws.compare(m, ws.pack(m, scale=64).output), "Error by layer"),
    "prune": (lambda m: ws.prune(m, sparsity=0.5), "Error by layer"),
    "survey": (lambda m: ws.survey([m, make_model(m.with_stem("b"), "ab")], scale=[8, 64]), "Error by scale"),
}


@pytest.mark.parametrize("verb", JOBS)
def test_each_report_draws_its_charts_and_tables_offline(browser, tmp_path, verb):
    job, title = JOBS[verb]
    with opened(browser, page_of(job(make_model(tmp_path / "m.safetensors")), tmp_path)) as page:
        assert title in page.locator("h2").all_text_contents()
        for drawn in (".treemap .slice", ".bars .point", ".scatterlayer .point", "tbody tr"):
            assert page.locator(drawn).count() > 1


def test_an_unusable_result_has_a_red_banner_alone_and_in_a_batch(browser, tmp_path):
    model = make_model(tmp_path / "in/m.safetensors", ["a.weight"])
    reports = run_batch("quantize", model, tmp_path / "out", scale=0.01), ws.quantize(model, scale=0.01)
    for number, report in enumerate(reports):
        write_page(report, path := tmp_path / f"{number}.html")
        with opened(browser, path) as page:
            expect(page.get_by_role("alert")).to_contain_text("is unusable. Ruined: 1 tensor, a.weight")
            expect(page.get_by_role("alert")).to_have_css("background-color", "rgb(179, 38, 30)")


def test_tables_sort_by_quantity_and_filter(browser, tmp_path):
    model = tmp_path / "m.safetensors"
    sizes = {"large": 2_000_000, "middle": 30_000, "small": 900} | {f"t{n}": n + 1 for n in range(20)}
    save_file({name: np.zeros(size, np.uint8) for name, size in sizes.items()}, model)
    with opened(browser, page_of(ws.inspect(model), tmp_path)) as page:
        names = page.locator("td:first-child")
        page.click("th button:text('Bytes')")
        assert names.all_text_contents()[:4] == ["large", "middle", "small", "t19"]
        page.click("th button:text('Bytes')")
        assert names.all_text_contents()[:2] == ["t0", "t1"]
        page.click("text=Show more")
        assert names.count() == len(sizes)
        page.fill("input", "MIDD")
        assert names.all_text_contents() == ["middle"]


def test_names_stay_text_in_the_page_its_charts_and_their_tooltips(browser, tmp_path):
    names = [f"layers.{n}.{MARKUP}" for n in range(2)] + ["a\u202e\x1b"]
    model = make_model(tmp_path / "<i>&amp;.safetensors", names)
    with opened(browser, page_of(ws.inspect(model, stats=True), tmp_path)) as page:
        assert "<i>&amp;.safetensors" in page.title()
        assert {names[0], "a\\u202e\\u001b"} <= set(page.locator("td").all_text_contents())
        assert f"…{MARKUP[-31:]}" in page.locator(".legendtext").all_text_contents()
        assert f"0.{MARKUP}" in page.locator(".slicetext .line").all_text_contents()
        for target in (".treemap .slice >> nth=-1", ".points .scatterlayer .point >> nth=0"):
            page.locator(target).hover(force=True)
            page.locator(f"{target.split()[0]} .hovertext .line").filter(has_text=MARKUP).wait_for()
        assert page.locator("a, b, i, img").count() == 0


def test_values_that_are_not_finite_are_counted_and_left_out(browser, tmp_path):
    for name, odd in (("a", 0), ("b", np.nan)):
        tensors = {"odd": np.full(4, odd), "x": np.full(4, ord(name) * 1.0), "none": np.zeros(0)}
        save_file(tensors, tmp_path / name)
    with opened(browser, page_of(ws.compare(tmp_path / "a", tmp_path / "b"), tmp_path)) as page:
        assert "Not shown: 1 for which it is not finite." in page.locator(".caption").all_text_contents()


def test_a_batch_shows_its_failures_and_each_model_on_demand(browser, tmp_path):
    for name in "ab":
        make_model(tmp_path / f"in/{name}.safetensors")
    (tmp_path / "in/bad.safetensors").write_bytes(b"not weights")
    report = run_batch("pack", [str(tmp_path / "in")], str(tmp_path / "out"))
    with opened(browser, page_of(report, tmp_path)) as page:
        assert "bad.safetensors" in page.locator("td").first.text_content()
        assert page.locator("details .chart").count() == 0
        page.locator("summary").first.click()
        page.wait_for_selector("details .treemap .slice")


@pytest.mark.parametrize("pattern", ["t{n}", "layers.{layer}.experts.{n}.weight"])
def test_what_is_drawn_does_not_grow_with_the_tensors(browser, tmp_path, pattern):
    tensors = {pattern.format(n=n, layer=n // 100): np.ones(1 + n % 7, np.float32) for n in range(10_000)}
    save_file(tensors, tmp_path / "m.safetensors")
    with opened(browser, page_of(ws.inspect(tmp_path / "m.safetensors"), tmp_path)) as page:
        assert page.locator("*").count() < 5000
        assert "15 of 10,000" in page.locator("footer").first.text_content()


def test_a_click_leads_into_a_tile_and_the_path_leads_out(browser, tmp_path):
    tensors = {f"{group}.{n}": np.ones(1, np.float32) for group in "abcd" for n in range(190)}
    save_file(tensors, tmp_path / "m.safetensors")
    with opened(browser, page_of(ws.inspect(tmp_path / "m.safetensors"), tmp_path)) as page:
        tiles = page.locator(".treemap .slice")
        assert tiles.count() == 1 + 4
        tiles.last.click(force=True)
        expect(tiles).to_have_count(1 + 190, timeout=60_000)
        page.locator(".pathbar").first.click(force=True)
        expect(tiles).to_have_count(1 + 4, timeout=60_000)


def test_the_treemap_of_an_archive_gives_its_true_share(tmp_path):
    report = ws.pack(make_model(tmp_path / "m.safetensors"))
    root = data_of(page_of(report, tmp_path))["charts"][0]["tiles"][0]
    assert root["size"] == 4 * 16 * 64 * sum(range(1, 25))
    assert root["shade"] * root["size"] == pytest.approx(sum(each.stored_bytes for each in report.tensors))


@given(st.lists(st.tuples(st.text("ab.", max_size=30), st.integers(1, 10**12)), min_size=1))
def test_tiles_fill_their_parents_exactly(leaves):
    tiles = treemap("", [Leaf(*leaf) for leaf in leaves], PLAIN).tiles
    assert tiles[0].size == sum(size for _, size in leaves)
    for index, tile in enumerate(tiles):
        assert sum(child.size for child in tiles if child.parent == index) in (0, tile.size)


@given(st.lists(st.floats(min_value=0) | st.just(math.nan), min_size=2), st.booleans())
def test_a_histogram_counts_every_value_that_it_can_place(values, log):
    plot = histogram("", values, Measure(Axis("", log=log), str))
    placed = sum(math.isfinite(value) and (value > 0 or not log) for value in values)
    assert sum(plot.series[0].y) == placed if plot else placed < 2
    json.dumps(plot, default=vars, allow_nan=False)


def test_thinning_keeps_the_worst_layer_in_its_place():
    errors = [(f"layers.{n}.weight", 1.0 if n == 4321 else 0.1) for n in reversed(range(10_000))]
    (series,) = by_layer("", errors, PLAIN).series
    assert len(series.x) <= 600
    assert series.x[series.y.index(1.0)] == 4321


def test_a_page_is_replaced_only_by_force_and_needs_its_extra(tmp_path, monkeypatch):
    report = ws.inspect(make_model(tmp_path / "m.safetensors"))
    path = page_of(report, tmp_path)
    with pytest.raises(OutputError, match="--force"):
        write_page(report, path)
    monkeypatch.setattr("weightsmith.core.extras.find_spec", lambda name: None)
    with pytest.raises(MissingExtraError, match=r"\.\[html\]"):
        write_page(report, path, force=True)
