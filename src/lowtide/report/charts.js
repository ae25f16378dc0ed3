// Charts. Axes are placed in percentages and only the data is stretched, so text keeps its size on any screen.

const ACTIVITIES = { f: "forward", b: "backward", u: "update", r: "recomputed", t: "transfer" };
const across = (share) => `${(100 * share).toFixed(2)}%`;
const up = (share) => across(1 - share);

// An axis has ticks, a label for each, and `at`, which maps a value to a share of its length.
function linearAxis(most, label, unit = 1) {
  const top = most || 1;
  const decade = 10 ** Math.floor(Math.log10(top / unit / 4));
  const step = unit * decade * [1, 2, 5, 10].find((factor) => unit * decade * factor * 4.99 >= top);
  const ticks = Array.from({ length: Math.floor(top / step + 1e-9) + 1 }, (_, index) => index * step);
  return { ticks, label: (tick) => (tick ? label(tick) : "0"), at: (value) => value / top };
}
const byteAxis = (most) => {
  const power = powerOf(most);
  return linearAxis(most, (size) => `${digits(size / 1024 ** power)} ${UNITS[power]}`, 1024 ** power);
};

// Linear near zero and logarithmic above, since overheads run from nothing to many times the step.
function overheadAxis(most) {
  const top = Math.max(1.2 * most, 0.012);
  const warp = (share) => Math.asinh(share / 0.02);
  const steps = top > 30 ? [0, 0.1, 1, 10, 100, 1e3, 1e4] : [0, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30];
  const ticks = steps.filter((tick) => tick <= top && (tick !== 0.01 || top < 2));
  return { ticks, label: (share) => `+${percent(share, 0)}`, at: (share) => warp(share) / warp(top) };
}

function chart(title, x, y, caption, ...content) {
  return html("div", { class: "chart" }, svg("svg", { role: "img", "aria-label": title },
    y.ticks.map((tick) => [
      svg("line", { class: "rule", x2: "100%", y1: up(y.at(tick)), y2: up(y.at(tick)) }),
      svg("text", { x: -9, y: up(y.at(tick)), dy: 4, "text-anchor": "end" }, y.label(tick)),
    ]),
    x.ticks.map((tick) => svg("text", { x: across(x.at(tick)), y: "100%", dy: 24, class: "middle" }, x.label(tick))),
    svg("text", { x: "50%", y: "100%", dy: 41, class: "middle" }, caption),
    content));
}

// Draws in units of `columns` by `rows`, upwards, over the given shares of a chart.
const stretched = (columns, rows, width, height, ...content) =>
  svg("svg", { viewBox: `0 ${-rows} ${columns} ${rows}`, preserveAspectRatio: "none", y: up(height),
    width: across(width), height: across(height) }, svg("g", { transform: "scale(1 -1)" }, content));

const heightAt = (layer, column) => layer[column] ?? layer[0];

function areas({ layers }) {
  const outline = (levels) => levels.flatMap((level, at) => [`${at},${level}`, `${at + 1},${level}`]);
  let below = Array(DATA.columns).fill(0);
  return layers.map((layer, kind) => {
    const above = below.map((level, column) => level + heightAt(layer, column));
    const points = [...outline(above), ...outline(below).reverse()].join(" ");
    below = above;
    return layer.some(Boolean) && svg("polygon", { points, fill: kindColour(kind) });
  });
}

function activityStrip({ activities }, width) {
  let start = 0;
  return activities.map(([letter, columns]) => {
    const place = { x: across((width * start) / DATA.columns), width: across((width * columns) / DATA.columns) };
    start += columns;
    const paint = { y: "100%", height: 6, transform: "translate(0 3)", fill: `var(--${ACTIVITIES[letter]})` };
    return svg("rect", { ...place, ...paint }, svg("title", {}, ACTIVITIES[letter]));
  });
}

// The legend is also the readout: it shows the peak, or the moment under the pointer or the arrow keys.
function memoryChart(picture, x, y, time, eagerBytes) {
  const width = picture.time_s ? x.at(picture.time_s) : 1;
  const height = y.at(picture.peak_bytes);
  const readout = html("div", { class: "legend readout", "aria-live": "polite" });
  const cursor = svg("circle", { r: 3.5, class: "cursor" });
  let shown;
  const show = (column) => {
    shown = Math.max(0, Math.min(DATA.columns - 1, column));
    const [atPeak, share] = [shown === picture.peak_column, (shown + 0.5) / DATA.columns];
    const scaled = (layer) => (heightAt(layer, shown) / DATA.scale) * picture.peak_bytes;
    const sizes = atPeak ? picture.at_peak : picture.layers.map(scaled);
    const size = (value) => html("b", {}, bytes(value, atPeak ? 4 : 2));
    fill(cursor, { cx: across(share * width), cy: up(y.at(sum(sizes))) }, []);
    refill(readout,
      html("span", { class: "when" }, atPeak ? "At the peak" : `At ${time(share * picture.time_s)}, about`, size(sum(sizes))),
      DATA.kinds.map((name, kind) => swatch(kindColour(kind), name, size(sizes[kind]))));
  };
  const drawn = chart(`Memory over the step: ${picture.title}, with a peak of ${bytes(picture.peak_bytes)}`, x, y,
    "time into the step",
    stretched(DATA.columns, DATA.scale, width, height, areas(picture)),
    activityStrip(picture, width),
    svg("line", { class: "level", x2: "100%", y1: up(y.at(eagerBytes)), y2: up(y.at(eagerBytes)) }),
    svg("text", { x: "100%", y: up(y.at(eagerBytes)), dy: -6, "text-anchor": "end" }, "eager's peak"),
    cursor);
  const onpointermove = ({ clientX }) => {
    const box = drawn.getBoundingClientRect();
    show(Math.floor(((clientX - box.left) / (box.width * width)) * DATA.columns));
  };
  const onkeydown = (event) => {
    const moves = { ArrowLeft: shown - 1, ArrowRight: shown + 1, Home: 0, End: DATA.columns, Escape: picture.peak_column };
    if (!(event.key in moves)) return;
    event.preventDefault();
    show(moves[event.key]);
  };
  const reset = () => show(picture.peak_column);
  reset();
  const keys = { tabindex: 0, role: "group", "aria-label": "The arrow keys move through the step", onkeydown };
  return [fill(drawn, { ...keys, onpointermove, onpointerleave: reset, onblur: reset }, []), readout];
}

function arenaChart({ arena, time_s }, time) {
  const rectangle = ([x, width, y, height, kind, label]) => {
    const about = label == null ? "smaller blocks" : `${arena.labels[label]}, about ${bytes((height / DATA.scale) * arena.size_bytes, 2)}`;
    return svg("rect", { x, y, width, height, fill: kindColour(kind), class: label != null && height > 15 ? "block" : "thin" },
      svg("title", {}, `${DATA.kinds[kind]}: ${about}`));
  };
  return chart("The arena: address against time", linearAxis(time_s, time), byteAxis(arena.size_bytes), "time into the step",
    stretched(DATA.scale, DATA.scale, 1, 1, [...arena.rectangles].reverse().map(rectangle)));
}

// `curves` holds each lever's points, as (x, overhead, tooltip). Sizes differ so that equal points all show.
function overheadChart(title, x, caption, curves, marks = []) {
  const y = overheadAxis(Math.max(0, ...[...Object.values(curves).flat(), ...marks].map((point) => point[1])));
  const place = ([value, overhead]) => [across(x.at(value)), up(y.at(overhead))];
  const dot = (point, paint) => svg("circle", { cx: place(point)[0], cy: place(point)[1], ...paint }, svg("title", {}, point[2]));
  const drawn = Object.entries(curves).map(([lever, points], rank) => [
    points.slice(1).map((point, at) => {
      const [[x1, y1], [x2, y2]] = [points[at], point].map(place);
      return svg("line", { x1, y1, x2, y2, stroke: `var(--${lever})`, "stroke-width": 3 - 0.75 * rank });
    }),
    points.map((point) => dot(point, { r: 5.5 - 1.25 * rank, fill: `var(--${lever})` })),
  ]);
  const labelled = marks.map((point) => [
    dot(point, { r: 7, class: "mark" }),
    svg("text", { x: place(point)[0], y: place(point)[1], dy: -12, class: "middle strong" }, point[2]),
  ]);
  return [
    chart(title, x, y, caption, drawn, labelled),
    legend(Object.keys(curves).map((lever) => swatch(`var(--${lever})`, DATA.levers[lever]))),
  ];
}
