// One case in full. Only the chosen case is ever drawn, so a large suite stays quick.

const PROBLEMS = { order: "Order", address: "Addresses", ...DATA.levers };
const basisOfPicture = (item, picture) => basisOf([item], picture.spills > 0);
const targetOf = (point) => `${DATA.levers[point.lever]}, ${point.clipped ? `${percent(point.reached, 0)} (lowest found)` : `${percent(point.saving, 0)} less`}`;

function aboutCase(item) {
  const { row } = item;
  const settings = kept([row.dtype, row.autocast && `autocast to ${row.autocast}`, row.mode === "train" && row.optimizer,
    row.seq_len && `sequences of ${row.seq_len}`, row.options]);
  return note(kept([
    row.operators != null && `${[counted(row.operators, "operator"), ...settings].join(", ")}.`,
    item.abstract && "Sizes and times are the graph file's, and its own order stands for eager.",
    ranksOf(item) && `Memory is per rank, of ${row.ranks}.`,
  ]).join(" "));
}

function memoryCards(item, picture) {
  const [eager, time] = [item.pictures[0], timeOf(item)];
  const x = linearAxis(Math.max(eager.time_s, picture.time_s), time);
  const y = byteAxis(1.1 * Math.max(eager.peak_bytes, picture.peak_bytes));
  const work = kept([
    picture.tiled > 0 && `${counted(picture.tiled, "operator")} in tiles`,
    picture.recomputed > 0 && counted(picture.recomputed, "recomputation"),
    picture.spills > 0 && `${counted(picture.spills, "spill")} of ${bytes(picture.spilled_bytes)} in all`,
  ]);
  const strip = ({ activities }) => !item.abstract && legend(html("span", {}, "Under the axis:"), Object.entries(ACTIVITIES)
    .map(([letter, name]) => activities.some(([each]) => each === letter) && swatch(`var(--${name})`, name)));
  const drawn = (each, cost) => card(`${each.title}: ${bytes(each.peak_bytes)}`, basisOfPicture(item, each),
    note(`A step takes ${time(each.time_s)}${cost}.`), memoryChart(each, x, y, time, eager.peak_bytes), strip(each));
  return [drawn(eager, ""), drawn(picture, work.length ? `, with ${work.join(" and ")}` : ": the same work, reordered")];
}

function ownersCards(item, picture) {
  const pictures = [item.pictures[0], picture];
  const most = Math.max(1, ...pictures.flatMap(({ owners }) => owners.map(([, sizes]) => sum(sizes))));
  const line = ([name, sizes]) => [
    html("span", { title: name }, name.split(/(?<=\.)/).map((part) => [part, html("wbr", {})])),
    bar(...sizes.map((size, kind) => [size / most, kindColour(kind), `${DATA.kinds[kind]}: ${bytes(size)}`])),
    bytes(sum(sizes)),
  ];
  return pictures.map((each) => card(`${each.title}: alive at the peak, by ${item.abstract ? "node" : "module"}`,
    basisOfPicture(item, each), note(`The peak is ${each.peak_in}.`), bars(each.owners.map(line)),
    legend(DATA.kinds.map((name, kind) => each.at_peak[kind] > 0 && swatch(kindColour(kind), name)))));
}

function arenaCard(item, picture) {
  const { arena } = picture;
  if (!arena) return null;
  const kinds = DATA.kinds.map((name, kind) => arena.rectangles.some((box) => box[4] === kind) && swatch(kindColour(kind), name));
  return card(`${picture.title}: the arena, ${bytes(arena.size_bytes)}`, basisOfPicture(item, picture),
    note(`The address and lifetime of ${counted(arena.blocks, "block")}`,
      arena.rectangles.some((box) => box[5] == null) && "; the smaller ones are sampled",
      `. With all that lives outside it, the plan promises ${bytes(picture.promise_bytes)}.`),
    arenaChart(picture, timeOf(item)), legend(kinds));
}

function curvesCard(item) {
  if (!item.tradeoffs.length) return null;
  const start = [orderedOf(item).promise_bytes, 0, `Reordering: ${bytes(orderedOf(item).promise_bytes)}`];
  const place = (point) =>
    [point.arena_peak_bytes, point.overhead, `${targetOf(point)}: ${bytes(point.arena_peak_bytes)}, ${added(point.overhead)}`];
  const levers = LEVERS.filter((lever) => pointsOf(item, lever).length);
  const curves = Object.fromEntries(levers.map((lever) => [lever, [start, ...pointsOf(item, lever).map(place)]]));
  const marks = [[eagerBytes(item), 0, "eager"]];
  if (item.asked) marks.push([item.pictures[1].promise_bytes, item.pictures[1].overhead, "your plan"]);
  const x = byteAxis(1.04 * Math.max(...[...Object.values(curves).flat(), ...marks].map(([size]) => size)));
  if (marks[1] && x.at(marks[0][0] - marks[1][0]) < 0.15 && marks[1][1] < 0.005) marks.shift();
  return card("Memory against time", basisOf([item], levers.some(spillsIn)),
    note("Time added for each peak. Every point is a whole plan that the checker passed. ", levers.some(spillsIn) && transfersOf(item)),
    overheadChart("Added time against peak memory", x, "promised peak", curves, marks));
}

function boundsCard(item, picture) {
  const { row } = item;
  const ordered = orderedOf(item);
  const levels = kept([
    { name: "Eager", size: eagerBytes(item), colour: "theirs" },
    { name: "Reordered", size: ordered.peak_bytes, colour: "order" },
    { name: "No order goes below", size: row["node_ordering.bound"] * GIB, colour: "bound" },
    picture !== ordered && { name: `${picture.title}: live bytes`, size: picture.peak_bytes, colour: "order" },
    picture.arena && { name: `${picture.title}: with gaps`, size: picture.promise_bytes, colour: "order" },
    { name: "State and inputs", size: row.resident_mem_usage * GIB, colour: "bound" },
  ]).filter(({ size }) => size > 0);
  const most = Math.max(...levels.map(({ size }) => size));
  const line = (solve) => {
    const amount = solve.problem in DATA.levers ? timeOf(item) : bytes;
    return [PROBLEMS[solve.problem], amount(solve.objective), amount(solve.bound), gapOf(solve), solve.method];
  };
  return card(`${picture.title}: bounds and gaps`, basisOfPicture(item, picture),
    bars(levels.map(({ name, size, colour }) => [name, bar([size / most, `var(--${colour})`]), bytes(size)])),
    picture.solves.length > 0 && [
      table(["Solved", "Found", "Bound", "Gap", "By"], picture.solves.map(line)),
      note("A gap is the share of the peak, or of the added time, that is not proven necessary. The bounds hold for: ",
        `${picture.solves.map((solve) => solve.bound_for).join("; ")}.`),
    ]);
}

function pointsCard(item) {
  const line = (point) => [targetOf(point), bytes(point.arena_peak_bytes), percent(savedOf(item, point.arena_peak_bytes)),
    added(point.overhead), html("span", { title: point.solve && `Among ${point.solve.bound_for}` }, gapOf(point.solve))];
  return item.tradeoffs.length > 0 && card("Every point of the curves", basisOf([item], item.tradeoffs.some(({ lever }) => spillsIn(lever))),
    note("Targets are shares of the reordered peak; savings are shares of eager's."),
    table(["Target", "Promise", "Saved", "Time", "Gap"], item.tradeoffs.map(line)));
}

function runsCard(item) {
  const runs = Object.entries(item.runs);
  const nameOf = (name) => name.replace(/^(\w+)-([\d.e-]+)$/, (_, lever, saving) => `${DATA.levers[lever]}, ${percent(+saving, 0)} less`);
  const verdict = ({ status }) => ({ SUCCESS: "same bits", FAIL: html("b", { class: "bad" }, "FAIL") })[status] ?? "not run";
  const line = ([name, run]) => [name === "order" ? WAYS.order : nameOf(name), verdict(run), bytes(run.measured_peak_bytes),
    bytes(run.promised_peak_bytes), seconds(run.measured_time_s), seconds(run.predicted_time_s)];
  const reasons = distinct(runs.map(([, run]) => run.reason)).join("; ");
  if (!runs.some(([, run]) => ["SUCCESS", "FAIL"].includes(run.status))) {
    return wide(note("No plan of this case was run beside eager", reasons ? `: ${reasons}` : "."));
  }
  return wide(card("Run beside eager", "measured", note(reasons),
    note("A measured peak also holds Python's objects and the libraries' buffers: some MiB, which no plan counts."),
    table(["Plan", "Result", "Measured peak", "Promised (simulated)", "Measured time", "Predicted (simulated)"], runs.map(line))));
}

function allocatorCard({ row }) {
  const line = (name, head, reserved) => reserved > 0 &&
    [name, bytes(reserved), bytes(row[`${head}.allocated_mem_at_peak`] * GIB), percent(row[`${head}.max_mem_fragmentation`])];
  const lines = [
    line("Eager", "profile", row["profile.peak_mem_usage"] * GIB),
    line(WAYS.order, "node_ordering.profile", row["node_ordering.profile.peak_reserved_bytes"]),
  ].filter(Boolean);
  return lines.length > 0 && wide(card("CUDA's caching allocator", "measured",
    table(["Step", "Peak reserved", "Allocated then", "Fragmentation"], lines),
    row["profile.alloc_count"] > 0 && note(`Allocating and freeing: ${counted(row["profile.alloc_count"], "call")}, `,
      `${seconds(row["profile.alloc_runtime"])}.`),
    row["node_ordering.profile"] === "FAIL" && html("p", { class: "bad" }, "The reordered step could not be profiled.")));
}

// Unless one was asked for, the page opens with the first plan that is clearly below the reordered one.
function mainPicture(item) {
  const [, first, ...others] = item.pictures;
  return (!item.asked && others.find((each) => each.promise_bytes < 0.9 * first.promise_bytes)) || first;
}

function caseBody(item, title, onchoose) {
  const failure = item.failure && html("pre", { class: "failure" }, item.failure);
  if (!item.pictures.length) return [aboutCase(item), failure];
  const plans = item.pictures.slice(1);
  const cards = grid();
  const tabs = plans.map((each) => html("button", { onclick: () => (show(each), onchoose(each.title)) },
    html("b", {}, each.title), html("small", {}, `${bytes(each.promise_bytes)}, ${added(each.overhead)} time`)));
  function show(picture) {
    tabs.forEach((tab, at) => tab.setAttribute("aria-pressed", plans[at] === picture));
    refill(cards, memoryCards(item, picture), ownersCards(item, picture), arenaCard(item, picture), curvesCard(item),
      boundsCard(item, picture), pointsCard(item), runsCard(item), allocatorCard(item));
  }
  show(plans.find((each) => each.title === title) ?? mainPicture(item));
  return [aboutCase(item), failure, html("div", { class: "tabs", role: "group", "aria-label": "Plan" }, tabs), cards];
}
