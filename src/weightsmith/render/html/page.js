// Draws the report. Its text reaches the page only through `element`, and a chart only through `plain`.
"use strict";

const FIRST_ROWS = 15;
const MORE_ROWS = 200;
const MOST_TILES = 250; // plotly takes a few milliseconds to fit each one's text
const MOST_LEVELS = 5; // each takes a heading's height from its tiles
const LEGEND_LETTERS = 32;
const LETTER_WIDTH = 7; // pixels, about
const COLOURS = ["#2563a8", "#e07b1a", "#2e9469", "#c23b53", "#7d5bb5", "#1a9db3", "#a8861c", "#d068a8"];
const TILE_COLOURS = ["#8db8e0", "#f2bb84", "#8fcbb0", "#e6a0ac", "#bba9dc", "#8bd0dc", "#d9c784", "#c3ccd5"];
const SHADES = [[0, "#f3f8ec"], [0.35, "#a9dbc4"], [0.7, "#4a9fc4"], [1, "#1f4788"]];
const GREY = "#8894a1";
const UNITS = { "%": 0.01, kB: 1e3, MB: 1e6, GB: 1e9, TB: 1e12 };
const inOrder = new Intl.Collator("en", { numeric: true }).compare;
// Plotly comes last in the page, so that the text and tables can be read while it loads.
const plotlyLoaded = new Promise((done) => addEventListener("DOMContentLoaded", done));

// Control characters, which could hide or reorder what is around them, are shown as escapes.
function visible(text) {
  return text.replace(/[\p{Cc}\p{Cf}\p{Cs}]/gu, (c) => `\\u${c.codePointAt(0).toString(16).padStart(4, "0")}`);
}

// Plotly reads tags and entities in any label.
function plain(text) {
  return visible(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

function shortened(name) {
  return name.length > LEGEND_LETTERS ? `…${name.slice(1 - LEGEND_LETTERS)}` : name;
}

function tooltip(lines) {
  return lines.map(plain).join("<br>");
}

function element(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: visible(text), className }));
}

function axis({ title, format, suffix, log }, values = []) {
  const positive = values.filter((value) => value > 0);
  const decades = Math.log10(Math.max(...positive) / Math.min(...positive));
  return {
    title: { text: plain(title), standoff: 8 },
    type: log ? "log" : "linear",
    dtick: log && decades > 1 ? (decades > 2.5 ? Math.ceil(decades / 8) : "D2") : undefined,
    minorloglabels: "complete",
    tickformat: format,
    ticksuffix: suffix,
    gridcolor: "#edf0f3",
    zeroline: false,
    ticklabelstandoff: 4,
  };
}

// Plotly makes elements even for levels that it hides, so it gets only those in sight, and the way up.
function inSight(tiles, top) {
  const indices = [];
  for (let index = top; index !== null; index = tiles[index].parent) indices.unshift(index);
  let level = [top];
  for (let depth = 1; depth < MOST_LEVELS; depth++) {
    const parents = new Set(level);
    level = [...tiles.keys()].filter((index) => parents.has(tiles[index].parent));
    if (indices.length + level.length > MOST_TILES) break;
    indices.push(...level);
  }
  return indices;
}

function treemap({ tiles: all, shading, shade_range }, top = 0) {
  const indices = inSight(all, top);
  const tiles = indices.map((index) => all[index]);
  const marker = { line: { color: "#fff", width: 1 }, pad: { t: 20, l: 3, r: 3, b: 3 }, depthfade: false };
  if (shading && shade_range) {
    const [cmin, cmax] = shade_range;
    const colorbar = { thickness: 10, outlinewidth: 0, len: 0.9, tickformat: shading.format };
    const colors = tiles.map((tile) => tile.shade ?? cmax);
    Object.assign(marker, { colors, colorscale: SHADES, cmin, cmax, showscale: true, colorbar });
  } else {
    marker.depthfade = true;
  }
  const trace = {
    type: "treemap",
    ids: indices.map((index) => `#${index}`),
    parents: tiles.map((tile) => (tile.parent === null ? "" : `#${tile.parent}`)),
    labels: tiles.map((tile) => plain(tile.label)),
    values: tiles.map((tile) => tile.size),
    text: tiles.map((tile) => plain(tile.figures)),
    hovertext: tiles.map((tile) => tooltip(tile.tip)),
    hoverinfo: "text",
    textinfo: "label+text",
    branchvalues: "total",
    level: `#${top}`,
    root: { color: "#eef1f5" },
    tiling: { pad: 1 },
    marker,
  };
  const margin = { t: 26, r: marker.showscale ? 76 : 4, b: 4, l: 4 };
  return [[trace], { margin, treemapcolorway: TILE_COLOURS, uniformtext: { minsize: 10, mode: "hide" } }];
}

function sideBySide({ x, series: [one] }) {
  const names = one.tips.map(([name]) => plain(shortened(name)));
  const trace = { type: "bar", orientation: "h", x: one.x, y: one.y, width: 0.6, marker: { color: COLOURS[0] } };
  Object.assign(trace, { text: one.tips.map(([, figure]) => plain(figure)), textposition: "auto" });
  Object.assign(trace, { hovertext: one.tips.map(tooltip), hoverinfo: "text" });
  const yaxis = { tickvals: one.y, ticktext: names, ticksuffix: " ", range: [Math.max(one.y.length, 2) - 0.5, -0.5] };
  const margin = { t: 4, r: 24, b: 46, l: 16 + LETTER_WIDTH * Math.max(...names.map((name) => name.length)) };
  return [[trace], { xaxis: { ...axis(x, one.x), rangemode: "tozero", nticks: 5 }, yaxis, margin }];
}

function plot({ kind, x, y, series, edges, ticks }) {
  const traces = series.map((one, index) => {
    const color = one.name || series.length === 1 ? COLOURS[index % COLOURS.length] : GREY;
    const trace = { x: one.x, y: one.y, name: plain(shortened(one.name || "other")), marker: { color, size: 7 } };
    Object.assign(trace, { hovertext: one.tips.map(tooltip), hoverinfo: "text" });
    if (kind === "points") return { ...trace, type: "scatter", mode: "markers" };
    // Lines often coincide, so each is broken more than the one below it.
    if (kind === "lines") return { ...trace, type: "scatter", line: { dash: ["solid", "dash", "dot"][index % 3] } };
    const width = one.x.map((start, bar) => edges[bar + 1] - start);
    return { ...trace, type: "bar", offset: 0, width, marker: { color, line: { color: "#fff", width: 1 } } };
  });
  const [xs, ys] = ["x", "y"].map((key) => series.flatMap((one) => one[key]));
  const layout = { xaxis: axis(x, xs), yaxis: axis(y, ys), showlegend: series.length > 1 };
  layout.margin = { t: 10, r: 24, b: 46, l: 72 };
  if (layout.showlegend) {
    layout.margin.r = 60 + LETTER_WIDTH * Math.max(...series.map((one) => shortened(one.name).length));
    layout.legend = { x: 1.01, font: { size: 11 } };
  }
  if (kind === "bars" && Math.max(...ys) < 6) layout.yaxis.dtick = 1;
  if (kind === "lines") layout.xaxis.tickvals = [...new Set(xs)];
  if (kind === "points") {
    Object.assign(layout.xaxis, { tickvals: ticks.map(([at]) => at), ticktext: ticks.map(([, t]) => plain(t)) });
    Object.assign(layout.xaxis, { tickangle: 20, ticklabeloverflow: "allow", title: undefined });
    Object.assign(layout.margin, { b: 76, r: Math.max(layout.margin.r, 100) });
    layout.yaxis.rangemode = "tozero";
  }
  return [traces, layout];
}

// Returns the step that draws it, to be taken once every card has its width.
function addChart(parent, chart) {
  const card = element(parent, "section", "", `card ${chart.kind}`);
  element(card, "h2", chart.title);
  element(card, "p", chart.caption, "caption");
  const area = element(card, "div", "", "chart");
  const [traces, own] = ({ treemap, rows: sideBySide }[chart.kind] ?? plot)(chart);
  const layout = {
    font: { family: "system-ui, sans-serif", size: 12, color: "#1c2530" },
    hovermode: "closest",
    hoverlabel: { bgcolor: "#fff", bordercolor: GREY, font: { color: "#1c2530" }, align: "left" },
    ...own,
    margin: { ...own.margin, autoexpand: false }, // to fit a margin, plotly draws the whole chart again
  };
  const config = { displayModeBar: false, responsive: true };
  return async () => {
    await Plotly.newPlot(area, traces, layout, config);
    area.on("plotly_treemapclick", ({ nextLevel }) => {
      if (nextLevel) Plotly.react(area, treemap(chart, Number(nextLevel.slice(1)))[0], layout, config);
      return false; // in place of plotly's own move
    });
  };
}

// The number that a cell such as "1,024", "3.5 MB" or "12%" shows.
function quantity(cell) {
  if (cell.startsWith("inf")) return Infinity;
  return parseFloat(cell.replaceAll(",", "")) * (UNITS[cell.match(/%|[kMGT]B/)?.[0]] ?? 1);
}

function sorted(rows, column, isText, sign) {
  if (isText) return [...rows].sort((a, b) => sign * inOrder(a[column], b[column]));
  const keyed = rows.map((row) => [quantity(row[column]), row]);
  keyed.sort(([a], [b]) => isNaN(a) - isNaN(b) || sign * (a - b) || 0);
  return keyed.map(([, row]) => row);
}

// Only the rows in sight are elements, so a long table costs no more than a short one.
function addTable(parent, { title, columns, rows, text_columns }) {
  const card = element(parent, "section", "", "card table");
  const header = element(card, "header");
  if (title) element(header, "h2", title);
  const filter = Object.assign(element(header, "input"), { type: "search", placeholder: "Filter", ariaLabel: "Filter" });
  const table = element(element(card, "div", "", "scroll"), "table");
  const headings = element(element(table, "thead"), "tr");
  const body = element(table, "tbody");
  const footer = element(card, "footer");
  const count = element(footer, "p", "", "caption");
  const more = element(footer, "button", "Show more");
  const alignment = (column) => (column < text_columns ? "" : "number");
  let ordered = rows;
  let limit = FIRST_ROWS;

  function draw() {
    const wanted = filter.value.toLowerCase();
    const found = wanted ? ordered.filter((row) => row.some((cell) => cell.toLowerCase().includes(wanted))) : ordered;
    body.replaceChildren();
    for (const row of found.slice(0, limit)) {
      const line = element(body, "tr");
      row.forEach((cell, column) => element(line, "td", cell, alignment(column)));
    }
    count.textContent = `${Math.min(limit, found.length).toLocaleString("en")} of ${found.length.toLocaleString("en")}`;
    more.hidden = found.length <= limit;
  }

  columns.forEach((name, column) => {
    const heading = element(headings, "th", "", alignment(column));
    element(heading, "button", name).onclick = () => {
      const isText = column < text_columns;
      const before = heading.getAttribute("aria-sort");
      const ascending = before ? before === "descending" : isText;
      for (const other of headings.children) other.removeAttribute("aria-sort");
      heading.setAttribute("aria-sort", ascending ? "ascending" : "descending");
      ordered = sorted(rows, column, isText, ascending ? 1 : -1);
      draw();
    };
  });
  filter.oninput = draw;
  more.onclick = () => {
    limit += MORE_ROWS;
    draw();
  };
  if (rows.length <= FIRST_ROWS) [filter, footer].forEach((part) => part.remove());
  draw();
}

async function addReport(parent, report) {
  if (report.verdict) element(parent, "p", report.verdict, report.failed ? "verdict failed" : "verdict");
  element(parent, "h1", report.headline, report.failed ? "failed" : "");
  if (report.alarms.length) {
    const banner = Object.assign(element(parent, "div", "", "alarm"), { role: "alert" });
    for (const alarm of report.alarms) element(banner, "p", alarm);
  }
  const facts = element(parent, "dl");
  for (const [label, value] of report.facts) {
    element(facts, "dt", label);
    element(facts, "dd", value);
  }
  for (const note of report.notes) element(parent, "p", note, "note");
  const cards = element(parent, "div", "", "cards");
  if (report.failures) addTable(cards, report.failures);
  const drawings = report.charts.map((chart) => addChart(cards, chart));
  for (const table of report.tables) addTable(cards, table);
  for (const [source, model] of report.models) {
    const details = element(parent, "details");
    element(details, "summary", source, model.failed ? "failed" : "");
    details.addEventListener("toggle", () => addReport(details, model), { once: true });
  }
  await plotlyLoaded;
  for (const draw of drawings) await draw();
}

addReport(document.querySelector("main"), JSON.parse(document.getElementById("report").textContent)).then(() => {
  document.body.dataset.drawnAt = performance.now();
});
