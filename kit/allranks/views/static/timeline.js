// Draws the timeline that views/timeline.py describes.
// All spans of a style are one plotly shape, which draws far faster than one bar per span.
// So plotly cannot tell which span is under the pointer, and this file finds it instead.

const ROW_HEIGHT = 46;
const MIDDLE = 0.65; // where the spans are in their row; the label of a highlight goes above them
const LETTER_WIDTH = 7.5; // pixels, about, in a bold label
const MAX_DRAWN_SPANS = 6000;
const PADDING = 1 / 80; // of the window, on each side of it
const MIN_WINDOW = 1e-6; // seconds

class Timeline {
  // `ask` requests detail from the kernel, where there is one.
  constructor(ask, onSelect) {
    this.ask = ask;
    this.selection = {};
    this.plot = element("div", "ar-plot");
    this.tip = element("div", "ar-tip");
    this.legend = element("div", "ar-legend");
    this.hint = element("span");
    this.merged = element("span", "", "Dense spans are merged.");
    const button = (text, title, action) => Object.assign(element("button", "", text), { title, onclick: action });
    this.home = button("Divergence", "Back to the first divergence", () => this.zoom(null));
    this.clear = button("Clear selection", "Select nothing (Esc)", () => onSelect({}));
    const tools = [
      this.home,
      button("Whole cell", "Show the whole cell", () => this.zoom([0, Infinity])),
      button("+", "Zoom in (+)", () => this.zoomIn()),
      button("−", "Zoom out (-)", () => this.zoomOut()),
      this.clear,
    ];
    // This covers plotly's own handles on the axis, which stretch it when they are dragged near an end.
    this.axis = Object.assign(element("div", "ar-axis"), { title: "Drag to pan" });
    this.axis.onpointerdown = (event) => this.pan(event);
    const toolbar = element("div", "ar-tools", ...tools, element("span", "ar-muted ar-hint", this.hint, this.merged));
    this.node = element("div", "ar-timeline", this.legend, this.plot, this.axis, toolbar, this.tip);
    this.plot.onmousemove = (event) => this.hover(event);
    this.plot.onmouseleave = () => this.tip.replaceChildren();
    this.plot.onclick = (event) => {
      const hit = this.under(event);
      if (!hit) return;
      const box = hit.call && [hit.row, hit.start, hit.end];
      onSelect({ ...hit.call, rank: this.data.rows[hit.row].rank, position: hit.position, box });
    };
    this.observer = new ResizeObserver(() => {
      if (this.data && this.plot.clientWidth !== this.width) this.draw();
    });
    this.observer.observe(this.plot);
  }

  show(data, sameCell) {
    // Until the kernel has sent the detail anew, the old one is better than none, if it is still of the same rows.
    const ranksOf = ({ rows }) => rows.map((row) => row.rank).join();
    if (!sameCell || ranksOf(data) !== ranksOf(this.data)) this.detail = null;
    this.isDetailOld = true;
    this.data = data;
    this.hint.textContent = "Drag to zoom, drag the axis to pan, click to select. ";
    if (!data.timed) this.hint.append("A log gives the order, but no times. ");
    this.home.hidden = !data.marks.length;
    return this.zoom(sameCell ? this.chosen : null);
  }

  // `chosen` is the window that the user picked. Without one, the view follows the divergence.
  zoom(chosen) {
    this.chosen = chosen;
    const [start, end] = chosen ?? this.data.opening;
    // At an end of the cell the window stops, and keeps its width.
    const width = clamp(end - start, MIN_WINDOW, this.data.extent);
    const left = clamp(start, 0, this.data.extent - width);
    this.window = [left, Math.min(left + width, this.data.extent)];
    const drawn = this.draw();
    const coarse = this.layer.grain && this.layer.end - this.layer.start > 1.2 * (this.window[1] - this.window[0]);
    const old = this.layer === this.detail && this.isDetailOld;
    const isPanning = Boolean(this.axis.onpointermove);
    if ((coarse || old) && !isPanning) this.ask?.({ want: "detail", start: this.window[0], end: this.window[1] });
    return drawn;
  }

  pan({ button, clientX: from, pointerId }) {
    if (button) return;
    const [start, end] = this.window;
    const follow = ({ clientX }) => {
      const shift = (from - clientX) * this.pixel;
      if (shift || this.window[0] !== start) this.zoom([start + shift, end + shift]);
    };
    this.axis.setPointerCapture(pointerId);
    this.axis.onpointermove = follow;
    this.axis.onlostpointercapture = () => {
      this.axis.onpointermove = null;
      this.zoom(this.chosen); // now with detail
    };
  }

  zoomIn() {
    this.scale(1 / 3);
  }

  zoomOut() {
    this.scale(3);
  }

  scale(factor) {
    if (!this.data) return;
    const [start, end] = this.window;
    const anchors = [this.selection.box?.[1], this.data.marks[0]?.start];
    const anchor = anchors.find((time) => start <= time && time <= end) ?? (start + end) / 2;
    if ((end - start) * factor >= this.data.extent) return this.zoom([0, Infinity]); // which grows with the cell
    this.zoom([anchor + (start - anchor) * factor, anchor + (end - anchor) * factor]);
  }

  refine(layer) {
    this.detail = layer;
    this.isDetailOld = false;
    this.draw();
  }

  // Complete a panel's selection. If it names a line but no call that is drawn, it gets the last call from that line.
  locate(selection) {
    if (!this.data) return selection;
    const { rows, lines } = this.data;
    const isOfRank = ([row]) => selection.rank === undefined || rows[row].rank === selection.rank;
    const boxes = [selection.box, ...(lines[selection.file]?.[selection.line] ?? [])];
    const box = boxes.filter(Boolean).find(isOfRank);
    return { ...selection, box, rank: box ? rows[box[0]].rank : selection.rank };
  }

  select(selection) {
    this.selection = selection;
    if (!this.data) return;
    if (!selection.box) return this.draw();
    const [, start, end] = selection.box;
    const [left, right] = this.window;
    if (end >= left && start <= right) return this.draw();
    const half = Math.max(right - left, 1.5 * (end - start)) / 2;
    this.zoom([(start + end) / 2 - half, (start + end) / 2 + half]);
  }

  close() {
    this.observer.disconnect();
    Plotly.purge(this.plot);
  }

  // The finest layer that covers the window with few enough spans to draw, or else that of the whole cell.
  pickLayer() {
    const [start, end] = this.window;
    const covering = [...this.data.layers, this.detail].filter((layer) => layer?.start <= start && end <= layer.end);
    covering.sort((a, b) => a.grain - b.grain);
    const wholeCell = this.data.layers[0];
    const drawable = (layer) => layer === wholeCell || this.inWindow(layer).length <= MAX_DRAWN_SPANS;
    return covering.find(drawable) ?? wholeCell;
  }

  inWindow(layer) {
    const [left, right] = this.window;
    return layer.spans.filter(([, , start, end]) => end >= left && start <= right);
  }

  async draw() {
    const { rows, styles } = this.data;
    this.layer = this.pickLayer();
    this.spans = this.inWindow(this.layer).map(([row, style, start, end, count, call, position]) => (
      { row, style: styles[style], start, end, count, call: this.layer.calls[call], position }
    ));
    this.merged.style.visibility = this.spans.some((span) => span.count > 1) ? "" : "hidden";
    this.clear.disabled = !Object.keys(this.selection).length;
    this.width = this.plot.clientWidth;
    this.margin = { l: 28 + 7 * Math.max(...rows.map((row) => row.label.length)), r: 12, t: 4, b: 24 };
    this.axis.style.cssText = `height: ${this.margin.b}px; margin: -${this.margin.b}px 0 0 ${this.margin.l}px`;
    const [start, end] = this.window;
    this.range = [start - (end - start) * PADDING, end + (end - start) * PADDING];
    this.pixel = (this.range[1] - this.range[0]) / Math.max(100, this.width - this.margin.l - this.margin.r);
    const drawn = styles.filter((style) => this.spans.some((span) => span.style === style));
    this.showLegend(drawn);
    await Plotly.react(this.plot, drawn.map((style) => this.trace(style)), this.layout(), PLOT_OPTIONS);
    this.plot.removeAllListeners("plotly_relayout");
    this.plot.on("plotly_relayout", () => {
      const [left, right] = this.plot.layout.xaxis.range;
      const padding = ((right - left) * PADDING) / (1 + 2 * PADDING);
      this.zoom([left + padding, right - padding]);
    });
  }

  showLegend(styles) {
    const entries = styles.map((style) => {
      const { name, colour, height, pattern } = LOOKS[style];
      return legendEntry(name, colour, Math.round(height * 32), pattern);
    });
    this.legend.replaceChildren(...entries);
  }

  trace(style) {
    const { name, colour, height, pattern } = LOOKS[style];
    const [x, y] = [[], []];
    for (const span of this.spans.filter((span) => span.style === style)) {
      // Leave a pixel between neighbours, and keep even the shortest span visible.
      const left = Math.max(span.start, this.range[0]);
      const right = Math.max(Math.min(span.end, this.range[1]) - this.pixel, left + 1.5 * this.pixel);
      const [top, bottom] = [span.row + MIDDLE - height / 2, span.row + MIDDLE + height / 2];
      x.push(left, right, right, left, null);
      y.push(top, top, bottom, bottom, null);
    }
    const hatching = { shape: pattern, fgcolor: colour, bgcolor: `${colour}55`, fgopacity: 1, size: 6, solidity: 0.4 };
    const fill = { fill: "toself", fillcolor: colour, fillpattern: pattern ? hatching : undefined };
    return { type: "scatter", mode: "none", ...fill, name, x, y };
  }

  highlights() {
    const { rows, marks } = this.data;
    const [left, right] = this.range;
    const visible = ({ start, end }) => end >= left && start <= right;
    const edges = ({ start, end }) => [Math.max(start, left) - 3 * this.pixel, Math.min(end, right) + 3 * this.pixel];
    const [shapes, annotations] = [[], []];
    const band = (name, row, fillcolor, line = { width: 0 }) => shapes.push(
      { name, fillcolor, line, layer: "below", xref: "paper", x0: 0, x1: 1, y0: row, y1: row + 1 },
    );
    // `gap` is in pixels.
    const box = (name, span, line, gap = 0) => {
      const [x0, x1] = edges(span);
      const [wider, half] = [gap * this.pixel, 0.26 + gap / ROW_HEIGHT];
      const middle = span.row + MIDDLE;
      shapes.push({ name, line, x0: x0 - wider, x1: x1 + wider, y0: middle - half, y1: middle + half });
    };
    rows.forEach((row, index) => {
      if (row.culprit) band("culprit", index, `${COLOURS.culprit}1f`);
      else if (row.lost) band("late", index, `${COLOURS.late}1a`);
      if (row.lost && !marks.some((mark) => mark.row === index && visible(mark))) {
        const room = Math.floor((right - left) / this.pixel / LETTER_WIDTH);
        const text = row.lost.length > room ? `${row.lost.slice(0, room - 1)}…` : row.lost;
        const place = { x: left, xanchor: "left", y: index + 0.2 };
        annotations.push({ text: `<b>${escaped(text)}</b>`, ...place, showarrow: false });
      }
      if (row.rank !== this.selection.rank) return;
      band("selected row", index, row.culprit ? CLEAR : `${COLOURS.selected}1f`, { color: COLOURS.selected, width: 1 });
    });
    for (const mark of marks.filter(visible)) {
      const dash = mark.call ? "solid" : "3px,3px";
      const line = mark.culprit ? { color: COLOURS.culprit, width: 2.5 } : { color: COLOURS.neutral, width: 1.5 };
      box("mark", mark, { ...line, dash });
      const [x0, x1] = edges(mark);
      const fits = x0 + LETTER_WIDTH * mark.text.length * this.pixel < right;
      const place = fits ? { x: Math.max(x0, left), xanchor: "left" } : { x: Math.min(x1, right), xanchor: "right" };
      const text = mark.culprit ? `<b>${escaped(mark.text)}</b>` : escaped(mark.text);
      annotations.push({ text, ...place, y: mark.row + 0.2, showarrow: false });
    }
    const selected = this.selectedSpan();
    // Its box goes around that of a mark, whose colour must stay visible.
    if (selected && visible(selected)) box("selected", selected, { color: COLOURS.selected, width: 2 }, 3);
    return { shapes, annotations };
  }

  selectedSpan() {
    const { box, rank } = this.selection;
    if (!box) return null;
    let [row, start, end] = box;
    // An update may have added rows.
    if (this.data.rows[row]?.rank !== rank) row = this.data.rows.findIndex((each) => each.rank === rank);
    return row < 0 ? null : { row, start, end };
  }

  layout() {
    const { rows, timed } = this.data;
    return {
      ...PLOT_LAYOUT,
      ...this.highlights(),
      width: this.width || 700, height: ROW_HEIGHT * rows.length + this.margin.t + this.margin.b,
      margin: { ...this.margin, autoexpand: false },
      dragmode: "zoom",
      xaxis: {
        range: [...this.range], showticklabels: timed, ticksuffix: " s", exponentformat: "none",
        showgrid: timed, gridcolor: GRID, zeroline: false, showline: true, linecolor: COLOURS.neutral,
      },
      yaxis: {
        range: [rows.length, 0], fixedrange: true, showgrid: false, zeroline: false, ticklabelstandoff: 6,
        tickvals: rows.map((_, index) => index + MIDDLE),
        ticktext: rows.map((row) => (row.culprit ? `<b>▶ ${escaped(row.label)}</b>` : escaped(row.label))),
      },
    };
  }

  // The row under the pointer, and the shortest span within a few pixels of it.
  under(event) {
    const bounds = this.plot.getBoundingClientRect();
    const row = Math.floor((event.clientY - bounds.top - this.margin?.t) / ROW_HEIGHT);
    if (!this.data?.rows[row]) return null;
    const time = this.range[0] + (event.clientX - bounds.left - this.margin.l) * this.pixel;
    if (time < this.range[0]) return { row };
    const distance = (span) => Math.max(0, span.start - time, time - span.end);
    const near = this.spans.filter((span) => span.row === row && distance(span) <= 4 * this.pixel);
    near.sort((a, b) => distance(a) - distance(b) || a.end - a.start - (b.end - b.start));
    return near[0] ?? { row };
  }

  // The tooltip's lines for a span. Some may be empty.
  describe({ call, count, style, position, start, end }) {
    const isWait = style === "wait";
    const facts = [];
    if (count > 1) facts.push(`the first of ${count.toLocaleString("en")} spans`);
    if (this.data.timed) facts.push(duration(end - start));
    if (count === 1 && call.counts) facts.push(`${call.counts} ${position}`);
    if (count === 1 && call.status && !isWait) facts.push(call.status);
    const title = isWait ? `wait for ${call.title}` : call.title;
    return [element("b", "", title), call.name, call.where, facts.join(", ")];
  }

  hover(event) {
    const hit = event.buttons ? null : this.under(event);
    if (!hit) return this.tip.replaceChildren();
    const { label, note } = this.data.rows[hit.row];
    const lines = hit.call ? this.describe(hit) : [];
    lines.push(element("span", "ar-muted", note ? `${label}: ${note}` : label));
    this.tip.replaceChildren(...lines.filter(Boolean).map((line) => element("div", "", line)));
    const bounds = this.node.getBoundingClientRect();
    const left = Math.min(event.clientX - bounds.left + 12, bounds.width - this.tip.offsetWidth);
    Object.assign(this.tip.style, { left: `${Math.max(0, left)}px`, top: `${event.clientY - bounds.top + 16}px` });
  }
}
