// Draws the JSON figure in a Plot's `spec`, and reports clicks on a heatmap or on a numbered point.
// page_plotly.js is put before this file.

async function importPlotly(source) {
  const address = URL.createObjectURL(new Blob([source], { type: "text/javascript" }));
  await import(address);
  URL.revokeObjectURL(address);
  return window.Plotly;
}

// The kernel sends its own copy to a page that has another version or none, as in VS Code.
async function loadPlotly(model) {
  const Plotly = await pagePlotly();
  if (Plotly?.version === model.get("plotly_version")) return Plotly;
  if (!globalThis.precisionLabPlotly) {
    const source = await new Promise((resolve) => {
      model.once("msg:custom", (_, [buffer]) => resolve(buffer));
      model.send({ needs_plotly: true });
    });
    globalThis.precisionLabPlotly ??= importPlotly(source);
  }
  return globalThis.precisionLabPlotly;
}

async function render(model, el) {
  const Plotly = await loadPlotly(model);
  const plot = el.appendChild(document.createElement("div"));
  const config = { displaylogo: false, modeBarButtons: [["toImage", "pan2d", "zoom2d", "resetScale2d"]] };
  let listening = false;

  async function draw() {
    const width = el.clientWidth; // 0 in a hidden tab, where text cannot be measured
    if (!width || !model.get("spec")) return;
    const { data, layout } = JSON.parse(model.get("spec"));
    el.style.height = `${layout.height}px`;
    if (!layout.height) return;
    await Plotly.react(plot, data, { ...layout, width }, config);
    if (listening) return;
    listening = true;
    plot.on("plotly_click", ({ points: [{ data, x, y, customdata, curveNumber }] }) => {
      if (data.type === "heatmap") model.send({ x, y, trace: curveNumber });
      else if (Number.isInteger(customdata)) model.send({ point: customdata });
    });
  }

  let lastWidth = 0;
  const resized = new ResizeObserver(() => {
    if (el.clientWidth !== lastWidth) draw();
    lastWidth = el.clientWidth;
  });
  el.classList.add("plab-plot");
  resized.observe(el);
  model.on("change:spec", draw);
  return () => {
    model.off("change:spec", draw);
    resized.disconnect();
    Plotly.purge(plot);
  };
}
