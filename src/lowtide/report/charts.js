// Elements, numbers and SVG charts. Strings only ever become text nodes.
"use strict";

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else node.setAttribute(name, value);
  }
  node.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return node;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];
const powerOf = (size) => Math.min(UNITS.length - 1, Math.floor(Math.log2(Math.max(size, 1)) / 10));
const orDash = (format) => (value, ...rest) => (value == null || Number.isNaN(value) ? "–" : format(value, ...rest));
const bytes = orDash((size) => `${+(size / 1024 ** powerOf(size)).toPrecision(4)} ${UNITS[powerOf(size)]}`);
const percent = orDash((share, digits = 1) => `${Number((100 * share).toFixed(digits)).toFixed(digits)}%`);
const seconds = orDash((time) => (time < 1 ? `${+(1000 * time).toPrecision(3)} ms` : `${+time.toPrecision(3)} s`));
const kindColour = (kind) => `var(--kind${kind})`;

// An axis has ticks, a label for each, and `at`, which maps a value to a share of its length.
function linearAxis(most, label, unit = 1) {
  const top = most || 1;
  const decade = 10 ** Math.floor(Math.log10(top / unit / 5));
  const step = unit * decade * [1, 2, 5, 10].find((factor) => unit * decade * factor * 5.5 >= top);
  const ticks = Array.from({ length: Math.floor(top / step + 1e-9) + 1 }, (_, index) => index * step);
  return { ticks, label, at: (value) => value / top };
}
const byteAxis = (most) => linearAxis(most, bytes, 1024 ** powerOf(most));
const stepAxis = (steps) => linearAxis(steps, (step) => (Number.isInteger(step) ? step.toLocaleString("en") : ""));

// Linear near zero and logarithmic above, since overheads run from nothing to many times the step.
function overheadAxis(most) {
  const top = Math.max(1.2 * most, 0.012);
  const warp = (share) => Math.asinh(share / 0.02);
  const ticks = [0, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 1000].filter((tick) => tick <= top);
  return { ticks, label: (share) => `+${percent(share, 0)}`, at: (share) => warp(share) / warp(top) };
}

// `draw` gets two functions, from shares of the width and of the height to coordinates.
function chart(title, across, up, caption, draw) {
  const [left, right, top, bottom] = [62, 516, 8, 222];
  const x = (share) => +(left + share * (right - left)).toFixed(1);
  const y = (share) => +(bottom - share * (bottom - top)).toFixed(1);
  return svg(
    "svg",
    { viewBox: "0 0 540 258", role: "img", "aria-label": title },
    up.ticks.map((tick) => [
      svg("line", { class: "rule", x1: left, x2: right, y1: y(up.at(tick)), y2: y(up.at(tick)) }),
      svg("text", { x: left - 6, y: y(up.at(tick)) + 4, "text-anchor": "end" }, up.label(tick)),
    ]),
    across.ticks.map((tick) =>
      svg("text", { x: x(across.at(tick)), y: bottom + 15, "text-anchor": "middle" }, across.label(tick)),
    ),
    svg("text", { x: x(0.5), y: bottom + 32, "text-anchor": "middle" }, caption),
    draw(x, y),
  );
}

function memoryChart(picture, mostBytes, { kinds, scale }) {
  const up = byteAxis(mostBytes);
  return chart(`Memory over the step: ${picture.title}`, stepAxis(picture.steps), up, "steps", (x, y) => {
    const count = picture.layers[0].length;
    const outline = (levels) =>
      levels.flatMap((level, at) =>
        [at, at + 1].map((edge) => `${x(edge / count)},${y(up.at((level / scale) * picture.peak_bytes))}`),
      );
    let below = Array(count).fill(0);
    const areas = picture.layers.map((layer, kind) => {
      const above = layer.map((height, at) => height + below[at]);
      const points = [...outline(above), ...outline(below).reverse()].join(" ");
      below = above;
      return svg("polygon", { points, fill: kindColour(kind) }, svg("title", {}, kinds[kind]));
    });
    const level = y(up.at(picture.peak_bytes));
    return [areas, svg("line", { x1: x(0), x2: x(1), y1: level, y2: level, stroke: "var(--ink)", "stroke-dasharray": 3 })];
  });
}

function arenaChart(picture, { kinds, scale }) {
  const { size_bytes, rectangles } = picture.arena;
  return chart("Address against time", stepAxis(picture.steps), byteAxis(size_bytes), "steps", (x, y) =>
    rectangles.map(([start, width, offset, height, kind]) => {
      const box = { x: x(start / scale), y: y((offset + height) / scale) };
      const size = { width: x((start + width) / scale) - box.x, height: y(offset / scale) - box.y };
      const paint = { fill: kindColour(kind), stroke: "var(--card)", "stroke-width": 0.25 };
      const title = svg("title", {}, `${kinds[kind]}, about ${bytes((height / scale) * size_bytes)}`);
      return svg("rect", { ...box, ...size, ...paint }, title);
    }),
  );
}

// Each curve starts from the reordered plan, which adds no time.
function tradeoffChart(points, startBytes, levers) {
  const across = byteAxis(1.03 * Math.max(startBytes, ...points.map((point) => point.arena_peak_bytes)));
  const up = overheadAxis(Math.max(...points.map((point) => point.overhead)));
  return chart("Added time against memory", across, up, "promised peak", (x, y) =>
    Object.entries(levers).map(([lever, name], rank) => {
      const own = [{ arena_peak_bytes: startBytes, overhead: 0 }, ...points.filter((point) => point.lever === lever)];
      const place = (point) => [x(across.at(point.arena_peak_bytes)), y(up.at(point.overhead))];
      const colour = `var(--${lever})`;
      return [
        svg("polyline", { points: own.map(place).join(" "), fill: "none", stroke: colour, "stroke-width": 1.5 }),
        own.slice(1).map((point) => {
          const [cx, cy] = place(point);
          const title = svg("title", {}, `${name}: ${bytes(point.arena_peak_bytes)}, +${percent(point.overhead)}`);
          return svg("circle", { cx, cy, r: 5 - rank, fill: colour }, title);
        }),
      ];
    }),
  );
}
