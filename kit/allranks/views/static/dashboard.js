// The dashboard: a verdict, the timeline and the panels, linked by one selection.

const PATIENCE = 10_000; // milliseconds without an answer, after which the kernel may be gone
const SILENT = "No answer from the kernel. If it has restarted, run this cell again.";
const GONE = "The kernel has restarted, so this no longer updates. Run this cell again.";

class Dashboard {
  // `ask` sends a request to the kernel, where there is one.
  constructor(host, ask) {
    this.host = host;
    this.selection = {};
    this.panels = new Map(); // by name
    this.scrolls = new Map(); // by element
    this.picker = ask ? this.makePicker(ask) : element("b");
    this.status = element("span", "ar-status");
    this.verdict = element("div", "ar-verdict");
    this.timeline = new Timeline(ask, (selection) => this.select(selection));
    this.grid = element("div", "ar-panels");
    this.node = element(
      "div", "allranks-dashboard",
      element("style", "", STYLE_SHEET),
      element("div", "ar-top", this.picker, this.status),
      this.verdict,
      this.timeline.node,
      this.grid,
    );
    for (const [name, colour] of Object.entries(COLOURS)) this.node.style.setProperty(`--${name}`, colour);
    this.node.tabIndex = -1; // so that it gets the keys after a click
    this.node.onkeydown = (event) => this.press(event);
    this.node.onpointerdown = (event) => this.holdUpdates(event);
    const remember = ({ target }) => this.scrolls.set(target, [target.scrollLeft, target.scrollTop]);
    this.node.addEventListener("scroll", remember, { capture: true });
  }

  makePicker(ask) {
    const picker = element("select", "ar-picker");
    picker.title = "Cell";
    picker.dataset.lmSuppressShortcuts = true; // or JupyterLab would take the arrow keys
    picker.onchange = () => {
      this.picked = Number(picker.value);
      this.say("waiting for the kernel", { expectsMore: true });
      ask({ want: "cell", cell: this.picked });
    };
    picker.onpointerenter = picker.onfocus = () => ask({ want: "causes" });
    return picker;
  }

  say(text, { expectsMore = false } = {}) {
    this.status.textContent = text;
    clearTimeout(this.timer);
    if (expectsMore) this.timer = setTimeout(() => this.say(SILENT), PATIENCE);
  }

  press(event) {
    if (event.target === this.picker || event.ctrlKey || event.metaKey || event.altKey) return;
    if (event.key === "+" || event.key === "=") this.timeline.zoomIn();
    else if (event.key === "-") this.timeline.zoomOut();
    else if (event.key === "Escape") this.select({});
    else return;
    event.stopPropagation();
  }

  // An update would break off a drag, and replace a row between the two halves of a click.
  holdUpdates({ button, target }) {
    if (button || this.picker.contains(target)) return;
    const listening = new AbortController();
    this.released = new Promise((resolve) => {
      const release = () => setTimeout(resolve); // after the click
      for (const type of ["pointerup", "pointercancel"]) {
        addEventListener(type, release, { capture: true, signal: listening.signal });
      }
    });
    this.released.then(() => listening.abort());
  }

  async receive({ model, cell, live, cells, detail, error }) {
    await this.released;
    if (model && (this.picked ?? cell) !== cell) return; // an update of the cell that the user has just left
    if (this.picked !== undefined && (model || error)) {
      this.picked = undefined;
      // The kernel has replaced the picture, and so moved the dashboard, which takes the focus from it.
      if (document.activeElement === document.body) this.picker.focus({ preventScroll: true });
    }
    if (model) this.show(model, cell, live);
    if (cells) this.fillPicker(cells);
    if (detail && cell === this.cell) this.timeline.refine(detail);
    if (error) this.say(error);
  }

  async show(model, cell = 0, live = false) {
    const sameCell = cell === this.cell;
    this.timeline.node.hidden = !model.timeline;
    const diverged = !model.timeline || model.timeline.marks.length > 0;
    const isNews = !sameCell || (diverged && !this.diverged);
    this.cell = cell;
    this.diverged = diverged;
    if (!sameCell) this.selection = this.timeline.selection = {};
    if (!this.node.parentNode) this.host.replaceChildren(this.node);
    if (!this.picker.options) this.picker.textContent = model.name;
    this.say(live ? "● running" : "", { expectsMore: live });
    const steady = live && !diverged;
    this.node.classList.toggle("ar-live", steady);
    if (model.verdict !== this.verdictHtml) {
      this.verdict.innerHTML = this.verdictHtml = model.verdict; // rendered with autoescape by views/html.py
    }
    model.panels.forEach((data, index) => {
      const panel = this.panel(data);
      panel.node.style.order = index; // moving it in the document would scroll it back
      panel.show(data, steady);
      panel.select(this.selection);
    });
    if (model.timeline) await this.timeline.show(model.timeline, sameCell);
    if (isNews) {
      const selector = diverged ? ".ar-divergence" : ".ar-late, .ar-grows";
      for (const panel of this.panels.values()) panel.reveal(selector);
    }
    this.node.dataset.drawn = Number(this.node.dataset.drawn ?? 0) + 1;
  }

  panel(data) {
    if (!this.panels.has(data.name)) {
      const panel = new Panel(data, (selection) => this.select(this.timeline.locate(selection)));
      this.panels.set(data.name, panel);
      this.grid.append(panel.node);
    }
    return this.panels.get(data.name);
  }

  // Replacing the options would close an open list, so they are changed in place.
  fillPicker(cells) {
    this.picker.options.length = cells.length;
    cells.forEach(([value, text], index) => {
      const option = this.picker.options[index];
      if (option.value !== String(value) || option.text !== text) Object.assign(option, { value, text });
    });
    const chosen = String(this.picked ?? this.cell);
    if (this.picker.value !== chosen) this.picker.value = chosen;
  }

  select(selection) {
    this.selection = selection;
    this.timeline.select(selection);
    for (const panel of this.panels.values()) {
      panel.select(selection);
      if (panel.name !== selection.panel) panel.reveal("tr.ar-selected");
    }
  }

  // For after the dashboard was put elsewhere in the document, which scrolls all its parts back.
  restoreScrolls() {
    for (const [node, [left, top]] of this.scrolls) node.scrollTo(left, top);
  }

  loseKernel() {
    this.picker.disabled = true;
    this.timeline.ask = undefined;
    this.say(GONE);
  }

  close() {
    clearTimeout(this.timer);
    this.timeline.close();
    for (const panel of this.panels.values()) panel.showCharts([]);
  }
}

export function mount(host, ask) {
  return new Dashboard(host, ask);
}
