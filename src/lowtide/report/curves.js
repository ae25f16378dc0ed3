// Added time against memory, as curves whose points can be picked by mouse, touch or keyboard.

const REACH_PX = 44;
const OVERLAP_PX = 4;
let optionCount = 0;

// `curves` holds each way's points: {value, overhead, label}. Curves may share a point, and a point may have a `caption`
// to draw beside it. `landmarks` are drawn but cannot be picked. `mark` shows a pick, whether made here or elsewhere.
function curvesChart(title, x, curves, landmarks, onpick) {
  const ways = Object.keys(curves);
  const lines = ways.map((way) => [...curves[way]].reverse().sort((a, b) => a.value - b.value));
  const points = distinct(Object.values(curves).flat());
  const y = overheadAxis(Math.max(0, ...points.map((point) => point.overhead)));
  const place = ({ value, overhead }) => ({ cx: across(x.at(value)), cy: up(y.at(overhead)) });
  const segment = (from, to, paint) =>
    svg("line", { x1: place(from).cx, y1: place(from).cy, x2: place(to).cx, y2: place(to).cy, ...paint });
  const caption = (point, dy) => svg("text", { x: place(point).cx, y: place(point).cy, dy, class: "middle strong halo" }, point.caption);

  // Later curves are drawn thinner, so that equal points all show.
  const rankOf = (point) => lines.findIndex((line) => line.includes(point));
  const dots = new Map(points.map((point) => [point, svg("circle", {
    ...place(point), r: Math.max(2.25, 6 - 1.25 * rankOf(point)), fill: `var(--${point.way ?? ways[rankOf(point)]})`,
    id: `point${optionCount++}`, role: "option", "aria-label": point.label, "aria-selected": false,
  })]));
  const [ring, hover] = ["ring", "hover"].map((name) => svg("circle", { r: 10, class: name, visibility: "hidden" }));
  const readout = html("p", { class: "reading" });
  const hint = html("p", { class: "note hint" });
  const drawn = chart(x, y,
    svg("g", { "aria-hidden": true }, lines.map((line, rank) => line.slice(1).map((point, at) =>
      segment(line[at], point, { stroke: `var(--${ways[rank]})`, "stroke-width": Math.max(1, 3 - 0.75 * rank) }))),
    landmarks.map((point) => [svg("circle", { ...place(point), r: 5, class: "landmark" }), caption(point, -14)])),
    [...dots.values()],
    svg("g", { "aria-hidden": true }, points.map((point) => point.caption && caption(point, -14)), hover, ring));

  let current;
  let rank = 0;
  const describe = (point) => refill(readout, point ? point.about : "Pick a point to see its figures.");
  function mark(point) {
    current = point;
    if (!lines[rank].includes(point)) rank = rankOf(point);
    dots.forEach((dot, each) => dot.setAttribute("aria-selected", each === point));
    drawn.setAttribute("aria-activedescendant", dots.get(point).id);
    fill(ring, { ...place(point), visibility: "visible" }, []);
    describe(point);
    preview();
  }
  const pick = (point) => point && (mark(point), onpick?.(point));

  // A click takes the nearest point within reach. Where several lie on each other, a click on the same one takes the next.
  let clicked;
  function aimedAt(event) {
    const at = pointedAt(drawn, event);
    const far = (point) => Math.hypot((x.at(point.value) - at.x) * at.width, (y.at(point.overhead) - at.y) * at.height);
    const nearest = Math.min(...points.map(far));
    const pile = points.filter((point) => far(point) <= Math.min(REACH_PX, nearest + OVERLAP_PX)).sort((a, b) => far(a) - far(b));
    if (!clicked || clicked.point !== current || clicked.pile[0] !== pile[0]) return { pile, point: pile[0] };
    const known = distinct([...clicked.pile, ...pile]).filter((point) => pile.includes(point));
    return { pile: known, point: known[(known.indexOf(current) + 1) % known.length] };
  }
  // The readout is the picked point's alone, so what a click would pick has a line of its own.
  const preview = (point) => {
    const other = point !== current && point;
    fill(hover, { ...(other && place(other)), visibility: other ? "visible" : "hidden" }, []);
    refill(hint, other && `Click for ${other.label}`);
  };
  const along = (by) => () => pick(lines[rank][clamp(lines[rank].indexOf(current) + by, 0, lines[rank].length - 1)]);
  const over = (by) => () => {
    rank = (rank + by + lines.length) % lines.length;
    pick(leastBy(lines[rank], (point) => Math.abs(point.value - (current?.value ?? 0))));
  };
  describe();
  fill(drawn, {
    role: "listbox", "aria-label": `${title}. Left and right move along a curve; up and down change curve`,
    onclick: (event) => pick((clicked = aimedAt(event)).point),
    onpointermove: byMouse((event) => preview(aimedAt(event).point)), onpointerleave: byMouse(() => preview()),
    onkeydown: onKeys({ ArrowLeft: along(-1), ArrowRight: along(1), ArrowUp: over(-1), ArrowDown: over(1),
      Home: along(-Infinity), End: along(Infinity) }),
  }, []);
  const names = { ...WAYS, asked: "Your plan" };
  const drawnWays = distinct([...points.map((point) => point.way), ...ways]);
  return { mark, nodes: [drawn, legend(drawnWays.map((way) => swatch(`var(--${way})`, names[way]))), readout, hint] };
}
