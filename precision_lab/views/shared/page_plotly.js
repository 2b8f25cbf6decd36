// Resolves to the plotly.js in plotly's own extension for JupyterLab and Voila, or to null without it.
async function pagePlotly() {
  try {
    const extension = (await window._JUPYTERLAB["jupyterlab-plotly"].get("./mimeExtension"))();
    if (!extension.RenderedPlotly.Plotly) {
      // The extension starts the library when it first draws, so it is given an empty figure.
      const mimeType = extension.MIME_TYPE;
      const renderer = extension.rendererFactory.createRenderer({ mimeType });
      await renderer.renderModel({ data: { [mimeType]: { data: [], layout: {} } } });
    }
    return extension.RenderedPlotly.Plotly;
  } catch {
    return null;
  }
}
