"use strict";
// Draws a pair's plots when it is first opened.

const DATA = JSON.parse(document.getElementById("data").textContent);
const BLUE = "#1f62b5", ORANGE = "#d9730d", RED = "#b3261e", GREY = "#565f6b";
const MAP_TITLES = { module: "module outputs", gradient: "gradients", update: "updates" };
const MAP_OF = { forward: "module", update: "update" };
const DECADES = 4; // of the colour scale, on each side of the limit

// plotly reads a few HTML tags in its labels.
const asText = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

function element(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

function titled(parent, title) {
  const box = element(parent, "div");
  element(box, "h3", { textContent: title });
  return element(box, "div");
}

function draw(place, traces, layout) {
  const shared = {
    height: 230,
    margin: { l: 60, r: 10, t: 24, b: 40 },
    font: { family: "system-ui, sans-serif", size: 12 },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
  };
  Plotly.react(place, traces, { ...shared, ...layout }, { displayModeBar: false, responsive: true });
}

function line(name, x, y, color, dash = "solid", symbol = "circle") {
  return { name, x, y, mode: x.length > 50 ? "lines" : "lines+markers", line: { color, dash }, marker: { symbol } };
}

const stepAxis = (steps) => ({ title: { text: "step" }, zeroline: false, dtick: steps.at(-1) <= 20 ? 1 : undefined });

function drawLoss(parent, loss) {
  const row = element(parent, "div", { className: "side-by-side" });
  const [curves, apart] = ["Loss", "Difference in loss, against the tolerance"].map((title) => titled(row, title));
  const { steps, difference, tolerance, factor } = loss;
  const candidate = factor === 1 ? "candidate" : `candidate \u00d7 ${+factor.toPrecision(3)}`;
  draw(
    curves,
    [line("baseline", steps, loss.baseline, BLUE), line(candidate, steps, loss.candidate, ORANGE, "dash", "x-thin-open")],
    { xaxis: stepAxis(steps), hovermode: "x unified" },
  );
  // A log scale would hide the steps with no difference at all, so those sit on a floor.
  const sizes = [...difference, ...tolerance].filter((size) => size > 0);
  const floor = sizes.length ? Math.min(...sizes) / 10 : 0;
  const measured = line(difference.includes(0) && floor ? "difference (open: none)" : "difference", steps,
    difference.map((size) => (size === 0 ? floor : size)), GREY, "solid", difference.map((size) => (size ? "circle" : "circle-open")));
  draw(
    apart,
    [{ ...measured, customdata: difference, hovertemplate: "%{customdata}" }, { ...line("tolerance", steps, tolerance, RED, "dot"), mode: steps.length > 1 ? "lines" : "markers" }],
    { xaxis: stepAxis(steps), yaxis: { type: floor ? "log" : "linear", exponentformat: "e", dtick: 1 }, hovermode: "x unified" },
  );
}

function drawMap(place, map) {
  const names = DATA.names[map.names].map(asText), cells = atob(map.cells), width = map.steps.length;
  const levels = names.map((_, row) => map.steps.map((_, column) => cells.charCodeAt(row * width + column)));
  const each = (convert) => levels.map((row) => row.map((level) => (level ? convert((level - 128) / 16, level) : null)));
  const words = (decades, level) =>
    level === 1 ? "no error" : level === 255 ? "far over the limit" : `${(10 ** decades).toPrecision(2)} times the limit`;
  const heatmap = {
    type: "heatmap", x: map.steps, y: names, z: each((decades) => decades), zmin: -DECADES, zmax: DECADES, xgap: 1, ygap: 1,
    colorscale: [[0, "#f4f8fc"], [0.5, "#8fb6df"], [0.501, "#f9c49a"], [1, "#e8604f"]],
    text: each((decades) => (decades > 0 ? "\u00d7" : "")), texttemplate: "%{text}", textfont: { size: 11, color: "#000" },
    customdata: each(words), hovertemplate: "%{y}<br>step %{x}: %{customdata}<extra></extra>", hoverongaps: false,
    colorbar: { lenmode: "pixels", len: 200, y: 1, yanchor: "top", thickness: 12, tickvals: [-4, -2, 0, 2, 4], ticktext: ["1e-4", "0.01", "the limit", "100", "1e4"] },
  };
  draw(place, [heatmap], {
    height: Math.max(250, 15 * names.length + 60),
    margin: { l: 10, r: 10, t: 44, b: 6 },
    xaxis: { ...stepAxis(map.steps), side: "top", showgrid: false },
    yaxis: { type: "category", autorange: "reversed", automargin: true, dtick: 1, showgrid: false, tickfont: { size: 11 } },
  });
}

function drawMaps(parent, maps, quantity) {
  const place = titled(parent, "Each tensor's error, against its limit (\u00d7 is over):");
  const buttons = maps.map((map) => element(place.previousSibling, "button", { textContent: MAP_TITLES[map.quantity] }));
  const choose = (chosen) => {
    buttons.forEach((button, number) => button.setAttribute("aria-pressed", number === chosen));
    drawMap(place, maps[chosen]);
  };
  buttons.forEach((button, number) => button.addEventListener("click", () => choose(number)));
  choose(Math.max(0, maps.findIndex((map) => map.quantity === (MAP_OF[quantity] ?? "gradient"))));
}

function drawCosts(parent, costs) {
  const row = element(parent, "div", { className: "side-by-side" }), nights = costs.map((night) => night.night);
  const facts = [["Seconds for a step, by night", "step_seconds", 1], ["Peak memory in MiB, by night", "peak_memory_bytes", 2 ** 20]];
  for (const [place, fact, unit] of facts.map(([title, ...rest]) => [titled(row, title), ...rest])) {
    const of = (side) => costs.map((night) => night[`${side}.${fact}`] / unit);
    const traces = [line("baseline", nights, of("baseline"), BLUE), line("candidate", nights, of("candidate"), ORANGE, "dash", "x")];
    draw(place, traces, { height: 180, yaxis: { rangemode: "tozero" } });
  }
}

function drawPair(details) {
  const parent = details.querySelector(".plots"), { loss, maps, costs } = DATA.pairs[details.dataset.pair];
  if (!details.open || parent.hasChildNodes()) return;
  if (loss) drawLoss(parent, loss);
  if (maps.length) drawMaps(parent, maps, details.dataset.quantity);
  if (costs.length > 1) drawCosts(parent, costs);
}

function openLinked(id) {
  const target = document.getElementById(id);
  if (target instanceof HTMLDetailsElement) target.open = true;
}

for (const details of document.querySelectorAll("details.pair")) {
  details.addEventListener("toggle", () => drawPair(details));
  drawPair(details);
}
document.addEventListener("click", (event) => openLinked(event.target.closest("a")?.hash?.slice(1)));
openLinked(location.hash.slice(1));
