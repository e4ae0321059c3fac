// Draws a dashboard in place of its picture, which is all that the notebook holds: see views/dashboard.py.
// The kernel sends the drawing code, once per page.
const page = (globalThis.allranksPage ??= {});
page.library ??= new Promise((resolve) => (page.deliver = resolve));
page.replacers ??= new Map(); // by tag, the function that takes a dashboard's picture
page.tags ??= new WeakMap(); // by image

function loadLibrary(bytes) {
  page.loaded = true;
  const url = URL.createObjectURL(new Blob([bytes], { type: "text/javascript" }));
  page.deliver(import(url).finally(() => URL.revokeObjectURL(url)));
}

function tagOf(image) {
  if (!page.tags.has(image)) {
    const head = image.src.match(/^data:image\/png;base64,([A-Za-z\d+/]{160})/)?.[1] ?? "";
    page.tags.set(image, atob(head).match(/allranks\0(\w{32})/)?.[1]);
  }
  return page.tags.get(image);
}

function replacePictures() {
  for (const image of document.querySelectorAll("img")) page.replacers.get(tagOf(image))?.(image);
}

// Returns the promise of the dashboard.
function open(model, host) {
  const ask = (request) => model.send(request);
  const view = page.library.then((library) => library.mount(host, ask));
  model.on("msg:custom", (message) => message.library || view.then((view) => view.receive(message)));
  model.on("comm_live_update", () => view.then((view) => view.loseKernel())); // ipywidgets says this at a restart
  if (!page.loaded) ask({ want: "library" });
  ask({ want: "model" });
  return view;
}

export default {
  initialize({ model }) {
    model.on("msg:custom", (message, buffers) => message.library && !page.loaded && loadLibrary(buffers[0]));
    const host = Object.assign(document.createElement("div"), { className: "allranks-host" });
    let view;
    // A picture appears anew when the kernel updates it, and when its cell is moved.
    page.replacers.set(model.get("_tag"), (picture) => {
      if (host.isConnected) return;
      picture.before(host); // the style sheet hides the picture once something is drawn here
      view ??= open(model, host);
      view.then((view) => view.restoreScrolls());
    });
    page.observer ??= new MutationObserver(replacePictures);
    page.observer.observe(document.body, { childList: true, subtree: true });
    replacePictures();
    return () => {
      page.replacers.delete(model.get("_tag"));
      host.remove();
      view?.then((view) => view.close());
    };
  },

  // Where the widget itself is displayed, as inside another widget.
  render({ model, el }) {
    el.textContent = "The dashboard waits for the kernel. If that has restarted, show it again.";
    const view = open(model, el);
    return () => view.then((view) => view.close());
  },
};
