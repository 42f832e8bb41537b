// Each element with `data-chart` is drawn by Plotly when it comes into view, since a run may have a hundred charts.

const MOST_DOTS = 40;
const LONGEST_LABEL = 80;
const DASHES = { change: "dash", onset: "dot" };
const hasMouse = matchMedia("(hover: hover)").matches;
const inView = new Set();
const drawnFrom = new WeakMap();

const watcher = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    if (isIntersecting) inView.add(target);
    else inView.delete(target);
  }
  drawNext();
});

export function drawCharts() {
  for (const element of inView) {
    if (!element.isConnected) inView.delete(element);
  }
  document.querySelectorAll("[data-chart]").forEach((element) => watcher.observe(element));
  drawNext();
}

export function discardChart(element) {
  watcher.unobserve(element);
  Plotly.purge(element);
}

// One chart at a time, so that the page answers in between.
function drawNext() {
  const element = [...inView].find((one) => drawnFrom.get(one) !== one.dataset.chart);
  if (!element) return;
  const isNew = !drawnFrom.has(element);
  drawnFrom.set(element, element.dataset.chart);
  const chart = JSON.parse(element.dataset.chart);
  const traces = [...chart.lines.map(lineTrace), ...chart.marks.map(markTrace)];
  Plotly.react(element, traces, layout(chart), { displayModeBar: false, responsive: true, showTips: false });
  if (isNew && hasMouse && element.dataset.episodeLink) {
    element.on("plotly_click", ({ points }) => openEpisode(element.dataset.episodeLink, points[0]));
  }
  setTimeout(drawNext);
}

function openEpisode(link, point) {
  const phase = point.data.name === "held out" ? "&phase=eval" : "";
  location.href = `${link}&first=${point.x}&last=${point.x}${phase}`;
}

// Plotly reads a label as HTML, and a run's name is text.
function asText(label) {
  const short = label.length > LONGEST_LABEL ? `${label.slice(0, LONGEST_LABEL)}…` : label;
  return short.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

function lineTrace({ name, colour, x, y }) {
  return {
    name: asText(name),
    x,
    y,
    mode: x.length <= MOST_DOTS ? "lines+markers" : "lines",
    line: { color: colour, width: 1.8 },
    marker: { size: 5 },
  };
}

// A mark lies on an axis of its own, so that it spans the chart and leaves the curves' range alone.
function markTrace({ episode, kind, colour, text }) {
  return {
    name: kind,
    x: [episode, episode],
    y: [0, 1],
    yaxis: "y2",
    mode: "lines",
    line: { color: colour, dash: DASHES[kind], width: kind === "onset" ? 2 : 1 },
    hovertext: asText(text),
    hoverinfo: "text",
    showlegend: false,
  };
}

function layout({ lines, isShare }) {
  const axis = { gridcolor: "#eef0f3", zerolinecolor: "#d1d5db", automargin: true, fixedrange: !hasMouse };
  const share = { range: [-0.04, 1.04], tickformat: ".0%" };
  const last = Math.max(...lines.map(({ x }) => x.at(-1)));
  return {
    uirevision: "kept", // a zoom outlasts new episodes
    margin: { l: 10, r: 12, t: 8, b: 28 },
    font: { family: "system-ui, sans-serif", size: 12, color: "#4b5563" },
    showlegend: true,
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
    hovermode: "x unified",
    hoverlabel: { namelength: -1 },
    dragmode: hasMouse ? "zoom" : false, // a finger scrolls the page
    xaxis: { ...axis, title: { text: "episode", standoff: 4 }, dtick: last < 8 ? 1 : undefined },
    yaxis: { ...axis, ...(isShare ? share : { exponentformat: "e", hoverformat: ".4~g" }) },
    yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
  };
}
