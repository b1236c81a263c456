// Draws the comparison of several runs, from the data of `write_comparison_page` in html.py.
function showSummary() {
  const names = data.runs.map((run) => run.name);
  const validationIds = new Set(data.runs.map((run) => run.metrics.findLast((point) => point.series)?.series));
  document.title = `${names.join(", ")} · growable`;
  getElement("name").append(names.join(" and "));
  getElement("caption").append(...renderInlineCode(data.caption));
  getElement("steps-caption").append("Each run's validation loss; triangles mark its edits.");
  if (validationIds.size > 1) {
    getElement("steps-caption").append(" Their validation data differ, so compare the curves' shapes and not their values.");
  }
  fillTable("rows", ["name", "snapshot", "loss", "parameters", "step", "network"], data.rows.map((row) => [
    row.name, row.snapshot, formatLoss(row.loss), formatInteger(row.parameters), formatInteger(row.step), row.design,
  ]));
}

// Plot `metricKey` of each run as a step function or, without `metricKey`, its loss as a line.
function showCurves(id, xKey, xTitle, metricKey) {
  const traces = data.runs.flatMap((run, index) => {
    const yKey = metricKey ?? (run.metrics.some((point) => point.validation_loss != null) ? "validation_loss" : "training_loss");
    const points = run.metrics.filter((point) => point[yKey] != null && point[xKey] != null);
    const color = COLORS[index % COLORS.length];
    const curve = {
      name: escapeMarkup(run.name), ...createCurve(points, xKey, yKey),
      mode: points.length > 1 ? "lines" : "markers", line: { color, shape: metricKey ? "hv" : "linear" },
    };
    if (id !== "steps") return [curve];
    const edits = run.events.filter((event) => event.loss_after != null && !event.is_sampled && !event.is_restore);
    return [curve, {
      x: edits.map((edit) => edit.total_steps), y: edits.map((edit) => edit.loss_after),
      text: edits.map((edit) => escapeMarkup(edit.description)), hoverinfo: "text",
      mode: "markers", showlegend: false, marker: { symbol: "triangle-down", size: 10, color },
    }];
  });
  const yaxis = metricKey ? { rangemode: "tozero" } : { range: computeLossRange(traces) };
  drawPlot(id, traces, { height: 320, showlegend: true, xaxis: { title: { text: xTitle } }, yaxis });
}

showSummary();
showCurves("steps", "total_steps", "total steps");
showCurves("seconds", "seconds", "seconds");
showCurves("parameters", "total_steps", "total steps", "parameters");
