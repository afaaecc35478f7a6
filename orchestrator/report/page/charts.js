"use strict";
// Line charts, as SVG. A line is { name, values, color, dash, shown }, with one value for each x.

const WIDTH = 560, LEFT = 62, RIGHT = WIDTH - 14, TOP = 8, BELOW = 24;
const MOST_MARKERS = 50;

function element(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

function shape(parent, tag, attributes, text = "") {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.textContent = text;
  return parent.appendChild(made);
}

// About five round numbers between these two, no closer together than `finest`.
function roundNumbers(low, high, finest = 0) {
  const rough = (high - low) / 6, power = 10 ** Math.floor(Math.log10(rough));
  const gap = Math.max(finest, power * [1, 2, 5, 10].find((factor) => factor * power >= rough));
  const first = Math.ceil(low / gap), count = Math.floor(high / gap) - first + 1;
  return Array.from({ length: count }, (_, index) => Number(((first + index) * gap).toPrecision(12)));
}

// A scale has `share`, which puts a value between 0 and 1, and `ticks`, each a value with its label.
function linearScale(values, finest) {
  const least = Math.min(...values), most = Math.max(...values);
  const margin = (most - least) / 20 || Math.abs(most) / 20 || 1;
  const low = least - margin, high = most + margin;
  const label = (value) => (Math.abs(value) >= 1e7 ? value.toExponential() : String(value));
  return {
    share: (value) => (value - low) / (high - low),
    ticks: roundNumbers(low, high, finest).map((value) => [value, label(value)]),
  };
}

function logScale(values) {
  const powers = values.map(Math.log10);
  const whole = linearScale([Math.floor(Math.min(...powers)), Math.floor(Math.max(...powers)) + 1], 1);
  return {
    share: (value) => whole.share(Math.log10(value)),
    ticks: whole.ticks.map(([power]) => [10 ** power, `1e${power}`]),
  };
}

// A value that is missing breaks the line.
function drawLine(svg, line, points) {
  const moves = points.map((point, index) => (point ? `${points[index - 1] ? "L" : "M"}${point.x},${point.y}` : ""));
  const stroke = { stroke: line.color, "stroke-width": 2 };
  shape(svg, "path", { d: moves.join(""), fill: "none", "stroke-dasharray": line.dash ?? "none", ...stroke });
  if (points.length > MOST_MARKERS) return;
  points.forEach((point, index) => {
    const fill = line.shown?.[index] === 0 ? "#fff" : line.color;
    if (point) shape(svg, "circle", { cx: point.x, cy: point.y, r: line.dash ? 1.2 : 3, fill, ...stroke });
  });
}

function drawLegend(place, lines) {
  const legend = element(place, "div", { className: "legend" });
  for (const line of lines) {
    element(legend, "span", { textContent: line.name }).style.borderColor = line.color;
  }
}

// `nameOf` gives the words for an x. The strip above each x tells its values when the pointer rests on it.
function lineChart(place, xs, lines, { height = 200, scale = linearScale, alsoShow = [], nameOf, tickOf = String }) {
  const values = lines.flatMap((line) => line.values).filter(Number.isFinite);
  const across = linearScale(xs, 1), up = scale(values.length ? [...values, ...alsoShow] : [1]);
  const bottom = height - BELOW;
  const x = (value) => LEFT + (RIGHT - LEFT) * across.share(value);
  const y = (value) => bottom - (bottom - TOP) * up.share(value);
  drawLegend(place, lines);
  const svg = shape(place, "svg", { class: "chart", viewBox: `0 0 ${WIDTH} ${height}`, role: "img" });
  for (const [value, label] of up.ticks) {
    shape(svg, "line", { class: "grid", x1: LEFT, x2: RIGHT, y1: y(value), y2: y(value) });
    shape(svg, "text", { x: LEFT - 6, y: y(value) + 4, "text-anchor": "end" }, label);
  }
  for (const [value] of across.ticks.filter(([tick]) => xs[0] <= tick && tick <= xs.at(-1))) {
    shape(svg, "text", { x: x(value), y: height - 6, "text-anchor": "middle" }, tickOf(value));
  }
  for (const line of lines) {
    const points = line.values.map((value, index) => Number.isFinite(value) && { x: x(xs[index]), y: y(value) });
    drawLine(svg, line, points);
  }
  const width = (RIGHT - LEFT) / xs.length;
  xs.forEach((value, index) => {
    const strip = shape(svg, "rect", { class: "strip", x: x(value) - width / 2, y: TOP, width, height: bottom - TOP });
    const told = lines.map((line) => `${line.name}: ${(line.shown ?? line.values)[index] ?? "no number"}`);
    shape(strip, "title", {}, [nameOf(value), ...told].join("\n"));
  });
}
