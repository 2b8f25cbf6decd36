// A button that sends a file in pieces, each when the kernel asks for it.
// Jupyter's server drops a message of over 10 MB, and the connection with it.

function render(model, el) {
  const input = Object.assign(document.createElement("input"), { type: "file", hidden: true });
  const button = Object.assign(document.createElement("button"), {
    className: "jupyter-widgets jupyter-button widget-button",
    textContent: "Upload",
    onclick: () => input.click(),
  });
  button.style.width = "auto";
  el.append(button, input);

  let file, upload;
  input.onchange = () => {
    if (!input.files.length) return;
    [file, upload] = [input.files[0], Math.random()];
    input.value = ""; // so that the same file can be chosen again
    model.send({ upload, name: file.name, size: file.size });
  };

  async function sendPiece(request) {
    if (request.upload !== upload) return; // it is for another view, or for a file that was replaced
    try {
      const piece = await file.slice(request.start, request.stop).arrayBuffer();
      model.send({ upload: request.upload }, undefined, [piece]);
    } catch (error) {
      model.send({ upload: request.upload, failure: error.message });
    }
  }
  model.on("msg:custom", sendPiece);
  return () => model.off("msg:custom", sendPiece);
}
