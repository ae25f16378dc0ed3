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
  }
  const pick = (point) => point && (mark(point), onpick?.(point));

  // The nearest point within reach. Where several lie on each other, each click takes the next.
  function aimedAt(event) {
    const at = pointedAt(drawn, event);
    const far = (point) => Math.hypot((x.at(point.value) - at.x) * at.width, (y.at(point.overhead) - at.y) * at.height);
    const nearest = Math.min(...points.map(far));
    const pile = points.filter((point) => far(point) <= Math.min(REACH_PX, nearest + OVERLAP_PX)).sort((a, b) => far(a) - far(b));
    return pile[(pile.indexOf(current) + 1) % pile.length];
  }
  const preview = (point) => {
    fill(hover, { ...(point && place(point)), visibility: point ? "visible" : "hidden" }, []);
    describe(point ?? current);
  };
  const along = (by) => () => pick(lines[rank][clamp(lines[rank].indexOf(current) + by, 0, lines[rank].length - 1)]);
  const over = (by) => () => {
    rank = (rank + by + lines.length) % lines.length;
    pick(leastBy(lines[rank], (point) => Math.abs(point.value - (current?.value ?? 0))));
  };
  describe();
  fill(drawn, {
    role: "listbox", "aria-label": `${title}. Left and right move along a curve; up and down change curve`,
    onclick: (event) => pick(aimedAt(event)),
    onpointermove: byMouse((event) => preview(aimedAt(event))), onpointerleave: byMouse(() => preview()),
    onkeydown: onKeys({ ArrowLeft: along(-1), ArrowRight: along(1), ArrowUp: over(-1), ArrowDown: over(1),
      Home: along(-Infinity), End: along(Infinity) }),
  }, []);
  const names = { ...WAYS, asked: "Your plan" };
  const drawnWays = distinct([...points.map((point) => point.way), ...ways]);
  return { mark, nodes: [drawn, legend(drawnWays.map((way) => swatch(`var(--${way})`, names[way]))), readout] };
}
