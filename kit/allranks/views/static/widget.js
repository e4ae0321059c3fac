// The only code that a notebook saves with a dashboard. The kernel sends the drawing code, once per page.
const page = (globalThis.allranksPage ??= {});
page.library ??= new Promise((resolve) => (page.deliver = resolve));

function loadLibrary(bytes) {
  page.loaded = true;
  const url = URL.createObjectURL(new Blob([bytes], { type: "text/javascript" }));
  page.deliver(import(url).finally(() => URL.revokeObjectURL(url)));
}

export default {
  render({ model, el }) {
    el.textContent = "The dashboard waits for the kernel. If that has restarted, show it again.";
    const ask = (request) => model.send(request);
    const view = page.library.then((library) => library.mount(el, ask));
    model.on("msg:custom", (message, buffers) => {
      if (!message.library) view.then((view) => view.receive(message));
      else if (!page.loaded) loadLibrary(buffers[0]);
    });
    if (!page.loaded) ask({ want: "library" });
    ask({ want: "model" });
    return () => view.then((view) => view.close());
  },
};
