// Draws a chart that views/charts.py describes.

const CHART_HEIGHT = 150;

function fixedTicks(ticks) {
  return { tickvals: ticks.map(([place]) => place), ticktext: ticks.map(([, label]) => label), ticksuffix: "" };
}

class Chart {
  constructor(onSelect) {
    this.onSelect = onSelect;
    this.title = element("div", "ar-caption");
    this.plot = element("div", "ar-chart-plot");
    this.plot.style.height = `${CHART_HEIGHT}px`;
    this.legend = element("div", "ar-chart-legend");
    this.node = element("div", "ar-chart", this.title, this.plot, this.legend);
    this.observer = new ResizeObserver(() => {
      if (this.plot.clientWidth !== this.width) this.draw();
    });
    this.observer.observe(this.plot);
  }

  show(data) {
    this.data = data;
    this.title.textContent = data.title;
    const entries = data.series.map(({ label, colour, dash, band, dot, target }) => {
      const entry = legendEntry(label, colour, band ? 11 : dot || 3, band ? "band" : dash);
      if (dot) entry.firstChild.dataset.pattern = "disc";
      entry.onclick = () => this.onSelect(target);
      return entry;
    });
    if (data.limit) entries.push(legendEntry(data.limit[1], COLOURS.culprit, 2, "dash"));
    this.legend.replaceChildren(...entries);
  }

  draw() {
    this.width = this.plot.clientWidth;
    if (!this.width) return; // its panel is folded
    // The first series matter most, so they are drawn last.
    const traces = this.data.series.toReversed().flatMap((series) => this.traces(series));
    return Plotly.react(this.plot, traces, this.layout(), { ...PLOT_OPTIONS, staticPlot: true });
  }

  traces({ colour, dash, times, median, band, dot }) {
    const width = [COLOURS.neutral, COLOURS.selected].includes(colour) ? 1.5 : 2.5;
    const line = { mode: "lines", x: times, y: median, line: { color: colour, dash, width } };
    if (dot) Object.assign(line, { mode: "lines+markers", marker: { color: colour, size: dot }, cliponaxis: false });
    if (!band) return [line];
    const [low, high] = band;
    const outline = { x: [...times, ...times.toReversed()], y: [...low, ...high.toReversed()] };
    return [{ mode: "none", ...outline, fill: "toself", fillcolor: `${colour}33` }, line];
  }

  layout() {
    const { unit, top, time_unit, extent, limit, ticks } = this.data;
    const axis = { gridcolor: GRID, zeroline: false, exponentformat: "none" };
    const shapes = [];
    if (limit && limit[0] <= top) {
      const line = { color: COLOURS.culprit, width: 1.5, dash: "dash" };
      shapes.push({ name: "limit", type: "line", xref: "paper", x0: 0, x1: 1, y0: limit[0], y1: limit[0], line });
    }
    const layout = {
      ...PLOT_LAYOUT, shapes,
      width: this.width, height: CHART_HEIGHT, margin: { l: 66, r: 18, t: 8, b: 22, autoexpand: false },
      xaxis: { ...axis, range: [0, extent], ticksuffix: ` ${time_unit}`, showline: true, linecolor: COLOURS.neutral },
      yaxis: { ...axis, range: [0, top], ticksuffix: ` ${unit}`, nticks: 5, ticklabelstandoff: 4 },
    };
    if (ticks) {
      const [across, up] = ticks;
      Object.assign(layout.xaxis, fixedTicks(across));
      Object.assign(layout.yaxis, fixedTicks(up));
      layout.margin.l = 18 + 7.5 * Math.max(...up.map(([, label]) => label.length));
    }
    return layout;
  }

  close() {
    this.observer.disconnect();
    Plotly.purge(this.plot);
    this.node.remove();
  }
}
