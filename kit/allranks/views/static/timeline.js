// Draws the timeline that views/timeline.py describes; views/schema.py has its JSON.
// All spans of a style are one plotly shape, which draws far faster than one bar per span.
// So plotly cannot tell which span is under the pointer, and this file finds it instead.
// LOOKS and COLOURS come from views/palette.py.

const ROW_HEIGHT = 46;
const MIDDLE = 0.65; // where the spans are in their row; the label of a highlight goes above them
const MAX_DRAWN_SPANS = 6000;
const PADDING = 1 / 80; // of the window, on each side of it
const MIN_WINDOW = 1e-6; // seconds

function element(tag, className = "", ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children); // strings become text, never markup
  return node;
}

// plotly reads its labels as a kind of HTML.
const escaped = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

const clamp = (value, least, most) => Math.min(Math.max(value, least), most);

function duration(seconds) {
  if (seconds >= 1) return `${seconds.toFixed(2)} s`;
  if (seconds >= 1e-3) return `${(seconds * 1e3).toFixed(1)} ms`;
  return `${(seconds * 1e6).toFixed(0)} µs`;
}

class Timeline {
  // `ask` requests detail from the kernel, where there is one.
  constructor(ask, onSelect) {
    this.ask = ask;
    this.plot = element("div", "ar-plot");
    this.tip = element("div", "ar-tip");
    this.hint = element("span", "ar-muted ar-hint");
    const button = (text, title, action) => Object.assign(element("button", "", text), { title, onclick: action });
    this.home = button("Divergence", "Back to the first divergence", () => this.zoom(null));
    const tools = [
      this.home,
      button("Whole cell", "Show the whole cell", () => this.zoom([0, Infinity])),
      button("+", "Zoom in", () => this.scale(1 / 3)),
      button("−", "Zoom out", () => this.scale(3)),
    ];
    // This covers plotly's own handles on the axis, which stretch it when they are dragged near an end.
    this.axis = Object.assign(element("div", "ar-axis"), { title: "Drag to pan" });
    this.axis.onpointerdown = (event) => this.pan(event);
    const toolbar = element("div", "ar-tools", ...tools, this.hint);
    this.node = element("div", "ar-timeline", this.plot, this.axis, toolbar, this.tip);
    this.plot.onmousemove = (event) => this.hover(event);
    this.plot.onmouseleave = () => this.tip.replaceChildren();
    this.plot.onclick = (event) => {
      const hit = this.under(event);
      if (hit) onSelect({ ...hit.call, rank: this.data.rows[hit.row].rank, position: hit.position, hit });
    };
    this.observer = new ResizeObserver(() => {
      if (this.data && this.plot.clientWidth !== this.width) this.draw();
    });
    this.observer.observe(this.plot);
  }

  show(data, sameCell) {
    this.data = data;
    this.detail = null;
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
    if (coarse && !this.axis.onpointermove) this.ask?.({ want: "detail", start: this.window[0], end: this.window[1] });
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

  scale(factor) {
    const [start, end] = this.window;
    const anchors = [this.selection?.hit?.start, this.data.marks[0]?.start];
    const anchor = anchors.find((time) => start <= time && time <= end) ?? (start + end) / 2;
    this.zoom([anchor + (start - anchor) * factor, anchor + (end - anchor) * factor]);
  }

  refine(layer) {
    this.detail = layer;
    this.draw();
  }

  select(selection) {
    this.selection = selection;
    this.draw();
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

  hintText() {
    const sentences = ["Drag to zoom, drag the axis to pan, click to select."];
    if (this.spans.some((span) => span.count > 1)) sentences.push("Dense spans are merged.");
    if (!this.data.timed) sentences.push("A log gives the order, but no times.");
    return sentences.join(" ");
  }

  async draw() {
    const { rows, styles } = this.data;
    this.layer = this.pickLayer();
    this.spans = this.inWindow(this.layer).map(([row, style, start, end, count, call, position]) => (
      { row, style: styles[style], start, end, count, call: this.layer.calls[call], position }
    ));
    this.hint.textContent = this.hintText();
    this.width = this.plot.clientWidth;
    this.margin = { l: 28 + 7 * Math.max(...rows.map((row) => row.label.length)), r: 12, t: 30, b: 24 };
    this.axis.style.cssText = `height: ${this.margin.b}px; margin: -${this.margin.b}px 0 0 ${this.margin.l}px`;
    const [start, end] = this.window;
    this.range = [start - (end - start) * PADDING, end + (end - start) * PADDING];
    this.pixel = (this.range[1] - this.range[0]) / Math.max(100, this.width - this.margin.l - this.margin.r);
    const traces = styles.map((style) => this.trace(style)).filter((trace) => trace.x.length);
    // The legend draws all fills equally high, so a line stands in for the thin spans of waits.
    const thin = { mode: "lines", name: "wait", line: { color: COLOURS.neutral, width: 3 }, x: [null], y: [null] };
    if (traces.some((trace) => !trace.showlegend)) traces.push(thin);
    const options = { displayModeBar: false, doubleClick: false, showTips: false, typesetMath: false };
    await Plotly.react(this.plot, traces, this.layout(), options);
    this.plot.removeAllListeners("plotly_relayout");
    this.plot.on("plotly_relayout", () => {
      const [left, right] = this.plot.layout.xaxis.range;
      const padding = ((right - left) * PADDING) / (1 + 2 * PADDING);
      this.zoom([left + padding, right - padding]);
    });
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
    return { type: "scatter", mode: "none", ...fill, name, showlegend: style !== "wait", x, y };
  }

  highlights() {
    const { rows, marks } = this.data;
    const [left, right] = this.range;
    const visible = ({ start, end }) => end >= left && start <= right;
    const edges = ({ start, end }) => [Math.max(start, left) - 3 * this.pixel, Math.min(end, right) + 3 * this.pixel];
    const [shapes, annotations] = [[], []];
    const band = (name, row, fillcolor) => shapes.push(
      { name, fillcolor, layer: "below", xref: "paper", x0: 0, x1: 1, y0: row, y1: row + 1, line: { width: 0 } },
    );
    const box = (name, span, line) => {
      const [x0, x1] = edges(span);
      shapes.push({ name, line, x0, x1, y0: span.row + MIDDLE - 0.28, y1: span.row + MIDDLE + 0.28 });
    };
    rows.forEach((row, index) => {
      if (row.culprit) band("culprit", index, `${COLOURS.culprit}1f`);
      if (row.rank === this.selection?.rank) band("selected row", index, `${COLOURS.selected}2b`);
    });
    for (const mark of marks.filter(visible)) {
      const dash = mark.call ? "solid" : "3px,3px";
      const line = mark.culprit ? { color: COLOURS.culprit, width: 2.5 } : { color: COLOURS.neutral, width: 1.5 };
      box("mark", mark, { ...line, dash });
      const [x0, x1] = edges(mark);
      const fits = x0 + 7.5 * mark.text.length * this.pixel < right;
      const place = fits ? { x: Math.max(x0, left), xanchor: "left" } : { x: Math.min(x1, right), xanchor: "right" };
      const text = mark.culprit ? `<b>${escaped(mark.text)}</b>` : escaped(mark.text);
      annotations.push({ text, ...place, y: mark.row + 0.2, showarrow: false });
    }
    const hit = this.selection?.hit;
    if (hit?.call && rows[hit.row]?.rank === this.selection.rank && visible(hit)) {
      box("selected", hit, { color: COLOURS.selected });
    }
    return { shapes, annotations };
  }

  layout() {
    const { rows, timed } = this.data;
    const [clear, gridcolor] = ["rgba(0,0,0,0)", "rgba(128,128,128,0.18)"];
    const still = { itemclick: false, itemdoubleclick: false };
    return {
      ...this.highlights(),
      width: this.width || 700, height: ROW_HEIGHT * rows.length + this.margin.t + this.margin.b,
      margin: { ...this.margin, autoexpand: false },
      paper_bgcolor: clear, plot_bgcolor: clear, font: { family: "inherit", size: 12 },
      hovermode: false, dragmode: "zoom", showlegend: true,
      legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal", ...still },
      xaxis: {
        range: [...this.range], showticklabels: timed, ticksuffix: " s", exponentformat: "none",
        showgrid: timed, gridcolor, zeroline: false, showline: true, linecolor: COLOURS.neutral,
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
