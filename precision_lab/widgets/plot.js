// Draws the JSON figure in `spec`, and reports clicks on a heatmap or on a numbered point.

const library = () =>
  globalThis.precisionLabPlotly ??
  new Promise((resolve) => addEventListener("plab-plotly", () => resolve(library()), { once: true }));

async function render({ model, el }) {
  const Plotly = await library();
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
    plot.on("plotly_click", ({ points: [{ data, x, y, customdata }] }) => {
      if (data.type === "heatmap") model.send({ x, y });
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
    resized.disconnect();
    Plotly.purge(plot);
  };
}

export default { render };
