// Draws the report of one run, from the data of `collect_page_data` in html.py.
const run = data;
const VERDICT_COLORS = { helped: "#1a7f37", hurt: "#cf222e" };
const baselines = Object.entries(run.task.baselines).map(([key, name]) => [name, run.status.baselines[key]]);
const mainSnapshots = run.snapshots.filter((snapshot) => !snapshot.branch);  // without trials
const maxSteps = Math.max(1, ...[...run.metrics, ...mainSnapshots].map((point) => point.total_steps));
const stepsAxis = { title: { text: "total steps" }, range: [(run.widths[0]?.total_steps ?? 0) - maxSteps / 100, maxSteps * 1.01] };

const decodeBytes = (base64) => Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
const createRollbackCommand = (snapshotId) => createElement("code", `${run.rollback_command} ${snapshotId}`);

function formatLayerKind(layer) {
  const sparseWiring = layer.wiring !== "dense" && `${layer.wiring} ${layer.fan_in}`;
  return [layer.cell, layer.every > 1 && `every ${layer.every}`, layer.super && "super", sparseWiring].filter(Boolean).join(", ");
}

function formatEvaluation({ verdict, loss_change: lossChange, doubt: uncertainty, steps, step_time: stepTime, may_catch_up: mayCatchUp }) {
  const digits = Math.max(3, -Math.floor(Math.log10(Math.max(uncertainty, 1e-12))));
  let text = `${verdict}: ${Math.abs(lossChange).toFixed(digits)}`;
  if (verdict === "unclear" && !mayCatchUp) text += ` ± ${uncertainty.toFixed(digits)}`;
  text += ` ${lossChange < 0 ? "better" : "worse"} than the trend after ${formatInteger(steps)} steps`;
  if (stepTime) text += `, at ${stepTime.toFixed(1)}× the step time`;
  if (mayCatchUp) text += "; it may still recover";
  return text;
}

function showSummary() {
  const { status, task } = run;
  document.title = `${run.name} · growable`;
  getElement("name").append(run.name);
  const summary = [
    `Step ${formatInteger(status.step)}`,
    `${formatInteger(status.parameters)} parameters`,
    `validation loss ${formatLoss(status.validation_loss)}`,
    ...baselines.map(([name, loss]) => `baseline (${name}) ${formatLoss(loss)}`),
  ];
  if (status.live.count) {
    summary.push(`on ${formatInteger(status.live.count)} new ${task.timestep}s, before they were learned: ${formatLoss(status.live.loss)}`);
  }
  getElement("summary").append(summary.join(" · "));
  getElement("unit").append(task.loss_unit);
  for (const advice of run.advice) {
    getElement("advice").append(createElement("li", renderInlineCode(advice)));
  }
  const layerRows = run.layers.map((layer) => [layer.name, layer.width, formatLayerKind(layer), layer.reads.join(", ")]);
  if (status.task) layerRows.push(["readout", status[task.outputs_key], "linear", status.readout.join(", ")]);
  fillTable("layers", ["layer", "width", "kind", "reads"], layerRows);
  const settings = Object.entries(status.settings).map(
    ([key, value]) => `${key.replace("_", " ")} ${typeof value === "number" ? +value.toPrecision(3) : value}`);
  if (settings.length) getElement("settings").append(`Effective settings: ${settings.join(", ")}.`);
}

function showForecasts() {
  getElement("forecasts").hidden = !run.forecasts.length;
  for (const forecast of run.forecasts) {
    const container = createElement("div", []);
    const createTrace = (key, style) => ({ x: forecast.times, y: forecast[key], name: key, mode: "lines", ...style });
    getElement("forecasts").append(createElement("strong", forecast.title), container);
    drawPlot(container, [
      createTrace("low", { line: { width: 0 }, showlegend: false }),
      createTrace("high", { name: "80% interval", line: { width: 0 }, fill: "tonexty", fillcolor: "rgba(31,111,235,0.15)" }),
      createTrace("actual", { line: { color: "#1d2430", width: 1 } }),
      createTrace("forecast", { line: { color: "#1f6feb", width: 1.5 } }),
    ], { height: 220 });
  }
}

// Within one step, the periodic evaluation comes first, then each edit's loss before and after. A rollback leaves a gap.
function collectValidationPoints() {
  const eventPoints = run.events.flatMap((event) => {
    const createPoint = (loss) => ({ total_steps: event.total_steps, validation_loss: loss, series: event.series });
    if (event.is_restore) return [createPoint(null), createPoint(event.loss_after)];
    if (event.is_sampled || event.loss_after == null) return [];
    return [createPoint(event.loss_before), createPoint(event.loss_after)];
  });
  const eventSteps = new Set(eventPoints.map((point) => point.total_steps));
  const snapshotPoints = mainSnapshots.filter((snapshot) => !eventSteps.has(snapshot.total_steps));
  const evaluations = [...run.metrics, ...snapshotPoints].filter((point) => point.validation_loss != null);
  return [...evaluations, ...eventPoints].sort((a, b) => a.total_steps - b.total_steps);
}

function showLoss() {
  const createTrace = (points, key, style) => ({ ...createCurve(points, "total_steps", key), ...style });
  const trainingPoints = run.metrics.filter((point) => point.training_loss != null);
  const traces = [createTrace(trainingPoints, "training_loss", { name: "training", mode: "lines", line: { color: "#a9b4c4" } })];
  // Each validation set has its own curve. A rolling one changes with every new row, so it is drawn as one.
  const getValidationId = (point) => (run.task.has_rolling_validation || !point.series ? run.series : point.series);
  for (const [validationId, points] of Map.groupBy(collectValidationPoints(), getValidationId)) {
    const isCurrent = validationId === run.series;
    traces.push(createTrace(points, "validation_loss", {
      name: isCurrent ? "validation" : `validation on other data (${validationId})`,
      mode: "lines+markers", marker: { size: 3 }, line: { color: isCurrent ? "#1f6feb" : undefined },
    }));
  }
  const range = computeLossRange(traces);
  traces.push(createTrace(run.snapshots.filter((snapshot) => snapshot.branch), "validation_loss", { name: "trials", mode: "markers" }));
  if (baselines.length) {
    const [name, loss] = baselines.toSorted((a, b) => a[1] - b[1])[0];
    traces.push({ x: [0, maxSteps], y: [loss, loss], name, mode: "lines", line: { dash: "dot", color: "#8a6d3b", width: 1 } });
  }
  const getColor = (event) => VERDICT_COLORS[event.evaluation?.verdict] ?? "#6e7781";
  const formatTooltip = (event) =>
    [event.description, event.evaluation && formatEvaluation(event.evaluation)].filter(Boolean).map(escapeMarkup).join("<br>");
  traces.push({
    x: run.events.map((event) => event.total_steps), y: run.events.map((event) => (event.is_restore ? 0.9 : 0.97)),
    yaxis: "y2", showlegend: false, mode: "markers", hoverinfo: "text", text: run.events.map(formatTooltip),
    marker: { symbol: run.events.map((event) => (event.is_restore ? "arrow-left" : "triangle-down")), size: 11, color: run.events.map(getColor) },
  });
  const shapes = run.events.map((event) => ({
    type: "line", x0: event.total_steps, x1: event.total_steps, y0: 0, y1: 1, yref: "paper", opacity: 0.3,
    line: { width: 1, color: getColor(event) },
  }));
  drawPlot("loss", traces, { height: 380, xaxis: stepsAxis, yaxis: { range }, yaxis2: { overlaying: "y", range: [0, 1], visible: false }, shapes });
}

function showEdits() {
  const snapshotIds = new Set(run.snapshots.map((snapshot) => snapshot.id));
  function formatLossChange(event) {
    if (event.loss_before == null) return "";
    return `${formatLoss(event.loss_before)} → ${formatLoss(event.loss_after)}${event.is_sampled ? " on a sample" : ""}`;
  }
  function formatVerdict(event) {
    if (event.evaluation) return formatEvaluation(event.evaluation);
    if (event.is_restore) return "";
    return event.undo_id && event.undo_id === run.pending_undo_id ? "too early to tell" : "not evaluated";
  }
  getElement("edits-section").hidden = !run.events.length;
  fillTable("edits", ["total steps", "edit", "immediate loss", "verdict", "to undo it"], run.events.toReversed().map((event) => [
    formatInteger(event.total_steps),
    (event.kind === "autopilot" ? "autopilot: " : "") + event.description,
    createElement("span", formatLossChange(event), "nowrap"),
    createElement("span", formatVerdict(event), event.evaluation?.verdict),
    snapshotIds.has(event.undo_id) ? createRollbackCommand(event.undo_id) : "",
  ]));
}

// A branch runs from one restore to the next. Its parent is the branch on which the restored snapshot was saved.
function showBranches() {
  const branches = [{ startStep: run.first_step, firstId: 0 }];
  const findBranch = (snapshotId) => branches.findLastIndex((branch) => branch.firstId <= +snapshotId);
  for (const event of run.events.filter((event) => event.is_restore)) {
    branches.at(-1).endStep = event.previous_step;
    branches.push({
      startStep: event.step,
      parent: event.restored_id ? findBranch(event.restored_id) : branches.length - 1,
      firstId: +(event.snapshot_id ?? +event.undo_id + 1),
    });
  }
  branches.at(-1).endStep = run.status.step;
  function createPath(index, endStep) {
    const { startStep, parent } = branches[index];
    return { x: [startStep, startStep, endStep], y: [parent ?? index, index, index] };
  }
  const createTrace = (paths, line) => ({
    x: paths.flatMap((path) => [...path.x, null]), y: paths.flatMap((path) => [...path.y, null]), mode: "lines", hoverinfo: "skip", line,
  });
  const ancestorPaths = [];
  let endStep = run.status.step;
  for (let index = branches.length - 1; index >= 0; index = branches[index].parent ?? -1) {
    ancestorPaths.push(createPath(index, endStep));
    endStep = branches[index].startStep;
  }
  const getSymbol = (snapshot) => (snapshot.id === run.best ? "star" : snapshot.tag ? "diamond" : "circle");
  const formatTooltip = (snapshot) =>
    escapeMarkup([snapshot.id, snapshot.reason, ...snapshot.tags, formatLoss(snapshot.validation_loss)].join(" · "));
  const symbols = mainSnapshots.map(getSymbol);
  drawPlot("branches", [
    createTrace(branches.map((branch, index) => createPath(index, branch.endStep)), { color: "#a9b4c4" }),
    createTrace(ancestorPaths, { color: "#1f6feb", width: 3 }),
    {
      x: mainSnapshots.map((snapshot) => snapshot.step), y: mainSnapshots.map((snapshot) => findBranch(snapshot.id)),
      mode: "markers", hoverinfo: "text", text: mainSnapshots.map(formatTooltip),
      marker: { color: "#1d2430", size: symbols.map((symbol) => (symbol === "circle" ? 5 : 11)), symbol: symbols },
    },
  ], { showlegend: false, xaxis: { title: { text: "step" } }, yaxis: { visible: false, autorange: "reversed" } });
}

function showSpeed() {
  const createMetricCurve = (key) => createCurve(run.metrics.filter((point) => point[key] != null), "total_steps", key);
  drawPlot("speed", [
    { ...createMetricCurve(`${run.task.unit}_per_second`), name: `${run.task.unit} per second`, mode: "lines" },
    { ...createMetricCurve("learning_rate"), name: "learning rate", mode: "lines", yaxis: "y2" },
  ], {
    xaxis: stepsAxis, yaxis: { rangemode: "tozero" },
    yaxis2: { overlaying: "y", side: "right", type: "log", showgrid: false, automargin: true, dtick: "D2", tickformat: ".1~g" },
  });
}

const listLayerNames = (rows, key) => [...new Set(rows.flatMap((row) => Object.keys(row[key])))];

function showWidths() {
  // Repeat each point at the next change, so that the areas are step functions.
  const points = run.widths.flatMap((point, index) => [point, { ...point, total_steps: run.widths[index + 1]?.total_steps ?? maxSteps }]);
  drawPlot("widths", listLayerNames(points, "widths").map((layer) => ({
    name: escapeMarkup(layer), stackgroup: "nodes", mode: "none",
    x: points.map((point) => point.total_steps), y: points.map((point) => point.widths[layer] ?? 0),
  })), { showlegend: true, xaxis: stepsAxis, yaxis: { title: { text: "nodes" } } });
}

function showWeightChange() {
  const layers = listLayerNames(run.columns, "weight_change");
  getElement("weight-change-section").hidden = !layers.length;
  drawPlot("weight-change", layers.map((layer) => ({
    name: escapeMarkup(layer), type: "bar",
    x: run.columns.map((column) => `${+column.id}`), y: run.columns.map((column) => column.weight_change[layer]),
  })), { height: 340, xaxis: { type: "category", title: { text: "snapshot" } }, yaxis: { tickformat: ".0%", autorangeoptions: { clipmax: 2 } } });
}

function showSamples() {
  getElement("samples-section").hidden = !run.columns.some((column) => column.sample);
  const changed = run.columns.filter((column, index) => column.sample !== run.columns[index - 1]?.sample).reverse();
  fillTable("samples", ["step", "sample"], changed.map((column) => [formatInteger(column.step), createElement("div", column.sample, "text")]));
}

function showSnapshots() {
  if (run.omitted_snapshot_count) {
    getElement("omitted-snapshots").append(...renderInlineCode(`${formatInteger(run.omitted_snapshot_count)} older ones are listed by \`growable log\``));
  }
  const header = ["id", "from", "step", "loss", "parameters", "reason", "edits", "to restore it"];
  fillTable("snapshots", header, run.snapshots.toReversed().map((snapshot) => [
    createElement("span", (snapshot.branch ? "├ " : "") + snapshot.id, snapshot.branch && "branch"),
    snapshot.parent ?? "",
    formatInteger(snapshot.step),
    formatLoss(snapshot.validation_loss) + (snapshot.series === run.series ? "" : " (other data)"),
    formatInteger(snapshot.parameters),
    [snapshot.reason, ...snapshot.tags.map((tag) => `[${tag}]`), snapshot.id === run.best && "★ best"].filter(Boolean).join(" "),
    snapshot.edits.join("; "),
    createRollbackCommand(snapshot.id),
  ]));
}

function showPassageSource() {
  getElement("activations-section").hidden = !run.passage.length;
  let text = `On the validation ${run.task.data}.`;
  if (run.is_passage_generated) {
    text = run.passage.join("").trim() ? "On the network's own sample." : "The network's sample only repeated the data, and is omitted.";
    text += " `growable report --passages` shows the validation text instead.";
  }
  getElement("passage-source").append(...renderInlineCode(text));
}

function selectTicks(labels) {
  const tickvals = [...labels.keys()].filter((index) => index % Math.ceil(labels.length / 6) === 0);
  return { tickvals, ticktext: tickvals.map((index) => labels[index]) };
}

// Return the node index of each heatmap row, with null between layers. A wide layer is subsampled by usefulness rank.
function selectHeatmapRows(nodes) {
  const maxRowCount = Math.max(8, Math.floor(120 / nodes.layers.length));
  const ranked = [...nodes.id.keys()].sort((a, b) => nodes.usefulness[a] - nodes.usefulness[b]);
  return nodes.layers.flatMap((_, layerIndex) => {
    const layerNodes = ranked.filter((index) => nodes.layer[index] === layerIndex);
    const rowCount = Math.min(layerNodes.length, maxRowCount);
    const rows = Array.from({ length: rowCount }, (_, row) => layerNodes[Math.round((row * (layerNodes.length - 1)) / Math.max(1, rowCount - 1))]);
    return layerIndex ? [null, ...rows] : rows;
  });
}

function showNodes() {
  const { nodes } = run;
  const heatmap = decodeBytes(run.heatmap);  // (columns, nodes)
  const activations = decodeBytes(run.activations);  // (nodes, timesteps)
  function selectNode(index) {
    getElement("passage").replaceChildren();
    if (index < 0) {
      getElement("node-summary").textContent = "The latest snapshot has no such node.";
      return;
    }
    getElement("node-summary").textContent =
      `in ${nodes.layers[nodes.layer[index]]}, usefulness ${nodes.usefulness[index]} ${nodes.mark[index]}. Orange is positive, blue negative.`;
    getElement("node").value = nodes.id[index];
    run.passage.forEach((label, timestep) => {
      const activation = (activations[index * run.passage.length + timestep] - 128) / 127;
      const span = createElement("span", label);
      span.style.background = `rgba(${activation > 0 ? "240,130,20" : "31,111,235"},${0.8 * Math.abs(activation)})`;
      getElement("passage").append(span);
    });
  }
  // The inverse of `_encode_usefulness` in html.py.
  function getLogUsefulness(index, column) {
    const level = index == null ? 0 : heatmap[column * nodes.id.length + index];
    return level > 1 ? (level - 1) / 30 - 8 : null;
  }
  const rows = selectHeatmapRows(nodes);
  const z = rows.map((index) => run.columns.map((_, column) => getLogUsefulness(index, column)));
  const knownValues = z.flat().filter((value) => value != null);
  const [zmin, zmax] = [0.03, 0.99].map((fraction) => computeQuantile(knownValues, fraction));
  const layerCenters = nodes.layers.map((_, layerIndex) => computeQuantile([...rows.keys()].filter((row) => nodes.layer[rows[row]] === layerIndex), 0.5));
  const colorTicks = [0, 0.5, 1].map((fraction) => zmin + fraction * (zmax - zmin));
  drawPlot("heatmap", [{
    type: "heatmap", z, zmin, zmax, colorscale: "Viridis", hoverinfo: "text", hoverongaps: false,
    text: z.map((values, row) => values.map((value, column) => `node ${nodes.id[rows[row]]}, snapshot ${run.columns[column].id}: ${(10 ** value).toPrecision(2)}`)),
    colorbar: { thickness: 10, tickvals: colorTicks, ticktext: colorTicks.map((exponent) => (10 ** exponent).toPrecision(1)) },
  }], {
    height: 400, plot_bgcolor: "#e6e9ee",
    xaxis: { title: { text: "step" }, showgrid: false, zeroline: false, ...selectTicks(run.columns.map((column) => formatInteger(column.step))) },
    yaxis: { tickvals: layerCenters, ticktext: nodes.layers.map(escapeMarkup), automargin: true, showgrid: false, zeroline: false },
  }).then((plot) => plot.on("plotly_click", (click) => selectNode(rows[click.points[0].y] ?? -1)));
  getElement("node").addEventListener("input", (event) => selectNode(nodes.id.indexOf(event.target.valueAsNumber)));
  selectNode(nodes.usefulness.indexOf(Math.max(...nodes.usefulness)));
}

showSummary();
showForecasts();
showLoss();
showEdits();
showBranches();
showSpeed();
showWidths();
showWeightChange();
showSamples();
showSnapshots();
showPassageSource();
showNodes();
