// Memory over the step, by kind, with a readout of any moment.

const ACTIVITIES = { f: "forward", b: "backward", u: "update", r: "recomputed", t: "transfer" };
const GAPS = "gaps in the arena";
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
// `shown` is a picture with a name and a size. `levels` are the peaks to rule across, the highest first.
function memoryChart(shown, x, y, time, levels) {
  const width = shown.time_s ? x.at(shown.time_s) : 1;
  const gaps = shown.size_bytes - shown.live_bytes;
  const readout = html("div", { class: "legend readout", "aria-live": "polite" });
  const cursor = svg("circle", { r: 3.5, class: "cursor" });
  let column;
  const show = (wanted) => {
    column = clamp(wanted, 0, DATA.columns - 1);
    const [atPeak, share] = [column === shown.peak_column, (column + 0.5) / DATA.columns];
    const scaled = (layer) => (heightAt(layer, column) / DATA.scale) * shown.live_bytes;
    const sizes = atPeak ? shown.at_peak : shown.layers.map(scaled);
    const size = (value) => html("b", {}, bytes(value, atPeak ? 4 : 2));
    fill(cursor, { cx: across(share * width), cy: up(y.at(sum(sizes))) }, []);
    refill(readout,
      html("span", { class: "when" }, atPeak ? ["The peak", size(shown.size_bytes)]
        : [`Live at ${shown.time_s ? time(share * shown.time_s) : `${percent(share, 0)} of the step`}, about`, size(sum(sizes))]),
      DATA.kinds.map((name, kind) => swatch(kindColour(kind), name, size(sizes[kind]))),
      gaps > 0 && swatch("var(--bound)", GAPS, html("b", {}, atPeak ? bytes(gaps) : "–")));
  };
  const level = ([name, size], rank) => [
    svg("line", { class: "level", x2: "100%", y1: up(y.at(size)), y2: up(y.at(size)) }),
    svg("text", { x: rank ? 2 : "100%", y: up(y.at(size)), dy: -6, class: "halo", "text-anchor": rank ? "start" : "end" }, name),
  ];
  const drawn = chart(x, y, svg("g", { "aria-hidden": true },
    stretched(DATA.columns, DATA.scale, width, y.at(shown.live_bytes), areas(shown)),
    activityStrip(shown, width), levels.map(level), cursor));
  const point = (event) => show(Math.floor((pointedAt(drawn, event).x / width) * DATA.columns));
  const reset = () => show(shown.peak_column);
  reset();
  return [fill(drawn, {
    role: "group", "aria-label": `Memory over the step: ${shown.name}. The arrow keys move through it`,
    onpointerdown: point, onpointermove: point, onpointerleave: byMouse(reset), onblur: reset,
    onkeydown: onKeys({ ArrowLeft: () => show(column - 1), ArrowRight: () => show(column + 1),
      Home: () => show(0), End: () => show(DATA.columns), Escape: reset }),
  }, []), readout];
}
