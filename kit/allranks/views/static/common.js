// What the dashboard's scripts share. views/library.py joins them into one module, and views/schema.py has their JSON.
// LOOKS and COLOURS come from views/palette.py.

const CLEAR = "rgba(0,0,0,0)";
const GRID = "rgba(128,128,128,0.18)";
const PLOT_LAYOUT = {
  paper_bgcolor: CLEAR, plot_bgcolor: CLEAR, font: { family: "inherit", size: 12 }, hovermode: false, showlegend: false,
};
const PLOT_OPTIONS = { displayModeBar: false, doubleClick: false, showTips: false, typesetMath: false };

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

// An entry of a legend. Unlike plotly's own, these wrap in a narrow window.
function legendEntry(name, colour, height, pattern) {
  const swatch = element("span", "ar-swatch");
  swatch.style.color = colour;
  swatch.style.height = `${height}px`;
  if (pattern) swatch.dataset.pattern = pattern;
  return element("span", "", swatch, name);
}
