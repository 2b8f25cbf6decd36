// Shows a still in place of the output above it, once JupyterLab has failed to find that output's widget.
// page_plotly.js is put before this file.

const still = document.currentScript.parentElement;
const ownRow = still.closest(".jp-OutputArea-child");
const widgetRow = ownRow?.previousElementSibling;
const widgetOutput = widgetRow?.querySelector(".jp-OutputArea-output");

async function drawFigure(box) {
  const { data, layout } = JSON.parse(box.dataset.figure);
  const Plotly = layout.height && (await pagePlotly());
  if (!Plotly) return;
  const draw = () => Plotly.react(box, data, { ...layout, width: box.clientWidth }, { displayModeBar: false });
  box.style.height = `${layout.height}px`;
  new ResizeObserver(() => box.clientWidth && draw()).observe(box);
}

function showIfWidgetIsLost() {
  if (!widgetOutput.classList.contains("jupyter-widgets")) return; // the class of "model not found"
  watcher.disconnect();
  widgetRow.style.display = "none";
  ownRow.style.display = "";
  still.append(still.querySelector("template").content);
  still.querySelectorAll("[data-figure]").forEach(drawFigure);
}

const watcher = new MutationObserver(showIfWidgetIsLost);
if (widgetOutput) {
  ownRow.style.display = "none";
  watcher.observe(widgetOutput, { attributeFilter: ["class"] });
  showIfWidgetIsLost();
}
