// Draws any panel that views/panels describes, and links the rows of its tables to the selection.
// A selection has some of: rank, file and line, a call's key, lane and position, and a box on the timeline.

const isAtLine = (selection, { file, line }) => Boolean(file) && file === selection.file && line === selection.line;

function isSelected(selection, panel, table, line) {
  if (line === selection.origin) return true;
  if (["source", "communication", "delays"].includes(panel)) return isAtLine(selection, line);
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
  const row = { origin: line, lane: table.lane };
  const ranks = line.cells.length === table.columns.length ? table.columns[column] : null;
  const own = ranks?.length && line.targets?.at(column - line.cells.length);
  if (own) return { ...row, ...own, rank: ranks[0] };
  return { ...row, file: line.file, line: line.line, ...line.target, rank: ranks?.[0] ?? line.ranks?.[0] };
}

function bar(lengths) {
  const parts = lengths.map((length) => Object.assign(element("span"), { style: `width: ${100 * length}%` }));
  return element("div", "ar-bar", ...parts);
}

class Panel {
  constructor({ name, title }, onSelect) {
    this.name = name;
    this.onSelect = onSelect;
    this.charts = [];
    this.gallery = element("div", "ar-charts");
    this.text = element("div", "ar-text");
    this.content = element("div", "", this.gallery, this.text);
    this.body = element("div", "ar-body", this.content);
    this.node = element("details", `ar-panel ar-${name}`, element("summary", "", title), this.body);
    this.node.open = true;
  }

  show({ charts, tables, remarks }, live) {
    this.node.hidden = !(charts.length || tables.length || remarks.length || live);
    this.keepRoom(live);
    this.showCharts(charts);
    const json = JSON.stringify([tables, remarks]);
    if (json === this.json) return; // which spares the text that the user has marked
    this.json = json;
    this.rows = [];
    this.heads = [];
    const sentences = remarks.map((text) => element("div", "ar-remark", text));
    this.text.replaceChildren(...tables.flatMap((table) => this.table(table)), ...sentences);
  }

  showCharts(charts) {
    for (const chart of this.charts.splice(charts.length)) chart.close();
    while (this.charts.length < charts.length) {
      this.charts.push(new Chart((target) => this.onSelect({ panel: this.name, ...target })));
      this.gallery.append(this.charts.at(-1).node);
    }
    charts.forEach((data, index) => this.charts[index].show(data));
    for (const chart of this.charts) chart.draw(); // only now do they know their widths
  }

  // A browser scrolls back when the content shrinks, as a running cell's often does for one update.
  keepRoom(live) {
    const { style } = this.content;
    style.minHeight = live && this.body.scrollTop ? `${this.body.scrollTop + this.body.clientHeight}px` : "";
    style.minWidth = live && this.body.scrollLeft ? `${this.body.scrollLeft + this.body.clientWidth}px` : "";
  }

  table(table) {
    const heads = table.header.map((text) => element("th", "", text));
    this.heads.push(...heads.map((node, column) => ({ node, ranks: table.columns[column] })));
    const rows = table.lines.map((line) => {
      const node = element("tr", line.look && `ar-${line.look}`, ...line.cells.map((text) => element("td", "", text)));
      if (line.cells.length < heads.length) node.lastChild.colSpan = heads.length - line.cells.length + 1;
      if (line.bar) node.cells[table.header.indexOf("")].append(bar(line.bar));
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
