// The dashboard: a verdict, the timeline and panels of tables, linked by one selection.
// views/library.py puts it after timeline.js in one module, and views/schema.py has its JSON.

const TITLES = {
  collectives: "Collectives, side by side",
  source: "Source",
  stacks: "Stacks",
  communication: "Communication",
  shapes: "Shapes",
  waiting: "Who waits for whom",
  stragglers: "Stragglers",
  compiles: "Compiles",
};

const isAtLine = (selection, { file, line }) => Boolean(file) && file === selection.file && line === selection.line;

function isSelected(selection, panel, table, line) {
  if (line === selection.origin) return true;
  if (panel === "source" || panel === "communication") return isAtLine(selection, line);
  if (selection.panel === "source") return [line, ...(line.targets ?? [])].some((each) => isAtLine(selection, each));
  if (line.positions) {
    const [first, last] = line.positions;
    const inside = table.lane === selection.lane && first <= selection.position && selection.position <= last;
    return inside && line.keys.includes(selection.key);
  }
  const ofRank = Boolean(line.ranks?.includes(selection.rank));
  if (line.keys && selection.key) return ofRank && line.keys.includes(selection.key);
  return ofRank;
}

// A cell that holds the call of some ranks selects that call. Any other cell selects the row as a whole.
function selectionOf(table, line, column) {
  const row = { origin: line, lane: table.lane, position: line.positions?.[0] };
  const ranks = line.cells.length === table.columns.length ? table.columns[column] : null;
  const own = ranks?.length && line.targets?.at(column - line.cells.length);
  if (own) return { ...row, ...own, rank: ranks[0] };
  return { ...row, key: line.keys?.[0], file: line.file, line: line.line, rank: ranks?.[0] ?? line.ranks?.[0] };
}

class Panel {
  constructor(name, onSelect) {
    this.name = name;
    this.onSelect = onSelect;
    this.body = element("div", "ar-body");
    this.node = element("details", `ar-panel ar-${name}`, element("summary", "", TITLES[name]), this.body);
    this.node.open = true;
  }

  show(tables) {
    this.rows = [];
    this.heads = [];
    this.node.hidden = !tables.length;
    this.body.replaceChildren(...tables.flatMap((table) => this.table(table)));
  }

  table(table) {
    const heads = table.header.map((text) => element("th", "", text));
    this.heads.push(...heads.map((node, column) => ({ node, ranks: table.columns[column] })));
    const rows = table.lines.map((line) => {
      const node = element("tr", line.look && `ar-${line.look}`, ...line.cells.map((text) => element("td", "", text)));
      if (line.cells.length < heads.length) node.lastChild.colSpan = heads.length - line.cells.length + 1;
      if (line.share) node.lastChild.append(Object.assign(element("meter"), { value: line.share }));
      node.onclick = ({ target }) => {
        this.onSelect({ panel: this.name, ...selectionOf(table, line, target.closest("td")?.cellIndex) });
      };
      this.rows.push({ node, table, line });
      return node;
    });
    return [
      table.caption && element("div", "ar-caption", table.caption),
      element("table", "", element("thead", "", element("tr", "", ...heads)), element("tbody", "", ...rows)),
      table.footer && element("div", "ar-muted", table.footer),
    ].filter(Boolean);
  }

  select(selection) {
    for (const { node, ranks } of this.heads) node.classList.toggle("ar-selected", ranks.includes(selection.rank));
    for (const { node, table, line } of this.rows) {
      node.classList.toggle("ar-selected", isSelected(selection, this.name, table, line));
    }
  }

  // Scroll only the panel: scrollIntoView would move the notebook too.
  reveal(selector) {
    const row = this.body.querySelector(selector)?.getBoundingClientRect();
    if (!row) return;
    const frame = this.body.getBoundingClientRect();
    if (row.top < frame.top + 24 || row.bottom > frame.bottom) {
      this.body.scrollTop += row.top - frame.top - frame.height * 0.6;
    }
  }
}

class Dashboard {
  constructor(host, ask) {
    this.host = host;
    this.selection = {};
    this.picker = ask ? element("select", "ar-picker") : element("b");
    this.picker.title = "Cell";
    this.picker.dataset.lmSuppressShortcuts = true; // or JupyterLab would take the arrow keys
    this.picker.onchange = () => {
      this.picked = Number(this.picker.value);
      this.status.textContent = "waiting for the kernel";
      ask({ want: "cell", cell: this.picked });
    };
    this.picker.onpointerenter = this.picker.onfocus = () => ask?.({ want: "causes" });
    this.status = element("span", "ar-status");
    this.verdict = element("div");
    const select = (selection) => this.select(selection);
    this.timeline = new Timeline(ask, select);
    this.panels = Object.keys(TITLES).map((name) => new Panel(name, select));
    this.node = element(
      "div", "allranks-dashboard",
      element("style", "", STYLE_SHEET),
      element("div", "ar-top", this.picker, this.status),
      this.verdict,
      this.timeline.node,
      element("div", "ar-panels", ...this.panels.map((panel) => panel.node)),
    );
    for (const [name, colour] of Object.entries(COLOURS)) this.node.style.setProperty(`--${name}`, colour);
  }

  receive({ model, cell, live, cells, detail, error }) {
    if (model && (this.picked ?? cell) !== cell) return; // an update of the cell that the user has just left
    if (this.picked !== undefined && (model || error)) {
      this.picked = undefined;
      // The kernel has replaced the picture, and so moved the dashboard, which takes the focus from it.
      if (document.activeElement === document.body) this.picker.focus({ preventScroll: true });
    }
    if (model) this.show(model, cell, live);
    if (cells) this.fillPicker(cells);
    if (detail && cell === this.cell) this.timeline.refine(detail);
    if (error) this.status.textContent = error;
  }

  async show(model, cell = 0, live = false) {
    const sameCell = cell === this.cell;
    this.cell = cell;
    if (!sameCell) this.selection = this.timeline.selection = {};
    if (!this.node.parentNode) this.host.replaceChildren(this.node);
    if (!this.picker.options) this.picker.textContent = model.name;
    this.status.textContent = live ? "● running" : "";
    this.verdict.innerHTML = model.verdict; // rendered with autoescape by views/html.py
    for (const panel of this.panels) {
      panel.show(model.panels[panel.name]);
      panel.select(this.selection);
    }
    await this.timeline.show(model.timeline, sameCell);
    if (!sameCell || !this.diverged || !live) {
      for (const panel of this.panels) panel.reveal(".ar-divergence");
    }
    this.diverged = model.timeline.marks.length > 0;
    this.node.dataset.drawn = Number(this.node.dataset.drawn ?? 0) + 1;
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
    for (const panel of this.panels) {
      panel.select(selection);
      panel.reveal("tr.ar-selected");
    }
  }

  close() {
    this.timeline.close();
  }
}

export function mount(host, ask) {
  return new Dashboard(host, ask);
}
