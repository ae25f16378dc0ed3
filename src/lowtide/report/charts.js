// What all charts share. Axes are placed in percentages and only the data is stretched, so text keeps its size.

const across = (share) => `${(100 * share).toFixed(2)}%`;
const up = (share) => across(1 - share);

// An axis has ticks, a label for each, and `at`, which maps a value to a share of its length. It may have a caption.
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

// A step whose operators all take no time is drawn instruction by instruction.
const timeAxis = (most, time) => (most ? { ...linearAxis(most, time), caption: "time into the step" }
  : { ticks: [], at: () => 1, caption: "instructions in order, not time: the step takes none" });

// Added time runs from nothing to many times the step, so a long axis is linear near zero and logarithmic above.
function overheadAxis(most) {
  const top = Math.max(1.2 * most, 0.012);
  const label = (share) => `+${digits(100 * share)}%`;
  if (top <= 0.1) return { ...linearAxis(top, label), caption: "time added" };
  const warp = (share) => Math.asinh(share / 0.02);
  const steps = top > 30 ? [0, 0.1, 1, 10, 100, 1e3, 1e4] : [0, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30];
  const ticks = steps.filter((tick) => tick <= top && (tick !== 0.01 || top < 2));
  return { ticks, label, at: (share) => warp(share) / warp(top), caption: "time added (not linear: logarithmic above 2%)" };
}

function chart(x, y, ...content) {
  const axes = svg("g", { "aria-hidden": true },
    y.ticks.map((tick) => [
      svg("line", { class: "rule", x2: "100%", y1: up(y.at(tick)), y2: up(y.at(tick)) }),
      svg("text", { x: -9, y: up(y.at(tick)), dy: 4, "text-anchor": "end" }, y.label(tick)),
    ]),
    x.ticks.map((tick) => svg("text", { x: across(x.at(tick)), y: "100%", dy: 24, class: "middle" }, x.label(tick))),
    svg("text", { x: "50%", y: "100%", dy: 41, class: "middle" }, x.caption),
    y.caption && svg("text", { x: -56, y: -16 }, y.caption));
  return html("div", { class: y.caption ? "chart captioned" : "chart", tabindex: 0 }, svg("svg", { role: "none" }, axes, content));
}

// Where a pointer is, in shares of a chart from its lower left corner, and the chart's size in pixels.
function pointedAt(drawn, { clientX, clientY }) {
  const { left, bottom, width, height } = drawn.firstChild.getBoundingClientRect();
  return { x: (clientX - left) / width, y: (bottom - clientY) / height, width, height };
}
// A finger leaves after every tap, and what it picked should stay.
const byMouse = (action) => (event) => event.pointerType === "mouse" && action(event);

// Draws in units of `columns` by `rows`, upwards, over the given shares of a chart.
const stretched = (columns, rows, width, height, ...content) =>
  svg("svg", { viewBox: `0 ${-rows} ${columns} ${rows}`, preserveAspectRatio: "none", y: up(height),
    width: across(width), height: across(height) }, svg("g", { transform: "scale(1 -1)" }, content));
