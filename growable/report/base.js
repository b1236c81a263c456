// Shared by run.js and comparison.js. User text enters the page only as text nodes, or through `escapeMarkup` for Plotly.
"use strict";
const COLORS = ["#1f6feb", "#e16f24", "#1a7f37", "#8250df", "#bf3989", "#6e7781"];
const getElement = (id) => document.getElementById(id);
const data = JSON.parse(getElement("data").textContent);

const escapeMarkup = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const formatLoss = (value) => (value == null ? "–" : value.toFixed(4));
const formatInteger = (value) => value.toLocaleString("en");
const computeQuantile = (values, fraction) => values.toSorted((a, b) => a - b)[Math.round(fraction * (values.length - 1))];

function createElement(tag, content, className) {
  const element = document.createElement(tag);
  element.append(...[content].flat());
  if (className) element.className = className;
  return element;
}

// Return the nodes for `text`, with each part between backticks as a <code> element.
const renderInlineCode = (text) => text.split("`").map((part, index) => (index % 2 ? createElement("code", part) : part));

function fillTable(id, header, rows) {
  const createRow = (tag, cells) => createElement("tr", cells.map((cell) => createElement(tag, cell)));
  getElement(id).append(createRow("th", header), ...rows.map((cells) => createRow("td", cells)));
}

// The legend is below and the toolbar above. The toolbar's buttons are an allowlist, so that none can upload a chart.
function drawPlot(target, traces, layout) {
  const legend = { orientation: "h", yref: "container", y: 0, yanchor: "bottom", traceorder: "normal" };
  const defaults = { height: 280, margin: { l: 55, r: 10, t: 28, b: 40 }, legend, colorway: COLORS };
  const config = { responsive: true, displaylogo: false, modeBarButtons: [["zoom2d", "pan2d", "autoScale2d", "resetScale2d", "toImage"]] };
  return Plotly.newPlot(target, traces, { ...defaults, ...layout, xaxis: { automargin: true, ...layout.xaxis } }, config);
}

// Return a trace's coordinates, with a gap wherever x decreases, as training time does at a rollback.
function createCurve(points, xKey, yKey) {
  const withGaps = points.flatMap((point, index) => (index && point[xKey] < points[index - 1][xKey] ? [{}, point] : [point]));
  return { x: withGaps.map((point) => point[xKey] ?? null), y: withGaps.map((point) => point[yKey] ?? null) };
}

// Return the y range. Its maximum ignores the first 4% of the x axis, whose high losses would flatten the rest.
function computeLossRange(traces) {
  const maxX = Math.max(0, ...traces.flatMap((trace) => trace.x));
  const losses = traces.flatMap((trace) => trace.y).filter((loss) => loss != null);
  const lateLosses = traces.flatMap((trace) => trace.y.filter((loss, index) => loss != null && trace.x[index] >= maxX / 25));
  if (!lateLosses.length) return undefined;
  const low = Math.min(...losses);
  const high = Math.max(...lateLosses);
  const span = Math.max(high - low, Math.abs(low) / 50, 1e-6);
  return [low - span / 15, high + span / 6];
}
