// The headline, the table of cases, and the chosen case. Only the chosen case is drawn, so a large suite stays quick.

const DATA = JSON.parse(document.getElementById("data").textContent);
const LEVERS = { remat: "Recomputing", spill: "Spilling", joint: "Both" };
const GIB = 2 ** 30;

const labelOf = ({ row }) => `${row.model} ${row.mode} ${row.batch_size}`;
const note = (...text) => html("p", { class: "note" }, text);
const card = (title, about, ...content) => html("div", { class: "card" }, html("h3", {}, title), note(about), content);
const swatch = (colour, name) => html("span", {}, html("i", { style: `background:${colour}` }), name);
const legend = (swatches) => html("div", { class: "legend" }, swatches);
const cells = (tag, values) => values.map((value) => html(tag, {}, value));
const table = (heads, rows) =>
  html("div", { class: "scroll" },
    html("table", {}, heads && html("tr", {}, cells("th", heads)), rows.map((row) => html("tr", {}, cells("td", row)))));

function median(values) {
  const sorted = values.toSorted((a, b) => a - b);
  return (sorted[(sorted.length - 1) >> 1] + sorted[sorted.length >> 1]) / 2;
}

// The point that a lever is known by: the deepest of those that aim to save at most half.
function headlinePoint(item, lever) {
  const own = item.tradeoffs.filter((point) => point.lever === lever);
  return own.findLast((point) => point.saving <= 0.5) ?? own[0];
}
const savedOfEager = (item, point) => point && 1 - point.arena_peak_bytes / item.pictures[0].peak_bytes;

function headline() {
  const { summary } = DATA;
  const planned = DATA.cases.filter((item) => item.pictures.length);
  const training = planned.filter((item) => item.row.mode === "train");
  const shown = training.length ? training : planned;
  const figure = (title, saved, cost) =>
    html("div", { class: "card" }, html("h3", {}, title), html("div", { class: "figure" }, `${percent(median(saved))} less`),
      note(cost, html("br", {}), `from ${percent(Math.min(...saved))} to ${percent(Math.max(...saved))} less`));
  const ordered = shown.map((item) => item.row["node_ordering.saving"]).filter((saving) => saving != null);
  const levers = Object.entries(LEVERS).map(([lever, name]) => {
    const swept = shown.filter((item) => headlinePoint(item, lever));
    const saved = swept.map((item) => savedOfEager(item, headlinePoint(item, lever)));
    const added = median(swept.map((item) => headlinePoint(item, lever).overhead));
    return swept.length > 0 && figure(name, saved, `for ${percent(added)} more time`);
  });
  return [
    html("h1", {}, "Peak memory saved, and its cost in time"),
    note(`Against PyTorch's own order: medians of ${shown.length} ${training.length ? "training " : ""}cases, `,
      `${summary.basis}. Recomputing and spilling aim at half of the reordered peak, and stop where they must. `,
      `Plans run beside eager with the same bits: ${summary.verified}.`),
    summary.failed > 0 && html("p", { class: "bad" }, `${summary.failed} of ${summary.cases} cases failed.`),
    html("div", { class: "grid small" },
      ordered.length > 0 && figure("Reordering", ordered, `for no extra work; gap at most ${percent(summary.order.max_gap, 2)}`),
      levers),
  ];
}

const COLUMNS = [
  { head: "Case", value: labelOf, show: (label) => html("a", { href: `#${encodeURIComponent(label)}` }, label) },
  { head: "Eager", value: ({ row }) => row["simulated.peak_mem_usage"] * GIB, show: bytes },
  { head: "Reordered", value: ({ row }) => row["node_ordering.peak_mem_usage"] * GIB, show: bytes },
  { head: "Saved", value: ({ row }) => row["node_ordering.saving"], show: (share) => percent(share) },
  { head: "MODeL saved", value: (item) => item.published, show: (share) => percent(share) },
  { head: "Gap to bound", value: ({ row }) => row["node_ordering.gap"], show: (gap) => percent(gap, 2) },
  { head: "Arena gaps", value: ({ row }) => row["address_generation.fragmentation"], show: (gap) => percent(gap, 2) },
  ...Object.entries(LEVERS).map(([lever, name]) => ({
    head: `${name}: saved, added time`,
    value: (item) => savedOfEager(item, headlinePoint(item, lever)),
    show: orDash((saved, item) => `${percent(saved, 0)}, +${percent(headlinePoint(item, lever).overhead)}`),
  })),
  { head: "Real run", value: (item) => item.runs.order?.status, show: orDash(String) },
];
const state = { filter: "", column: null, direction: 1 };
const caseRows = html("tbody", {});
const detail = html("section", {});
const chosenCase = () =>
  DATA.cases.find((item) => `#${encodeURIComponent(labelOf(item))}` === location.hash) ?? DATA.cases[0];

function compare(first, second) {
  const [a, b] = [first, second].map(state.column.value);
  return state.direction * (typeof (a ?? b) === "string" ? `${a}`.localeCompare(b, "en", { numeric: true }) : (a || 0) - (b || 0));
}

function drawRows() {
  const words = state.filter.toLowerCase().split(/\s+/);
  const kept = DATA.cases.filter((item) => words.every((word) => labelOf(item).toLowerCase().includes(word)));
  const chosen = chosenCase();
  caseRows.replaceChildren(...(state.column ? kept.toSorted(compare) : kept).map((item) => {
    const shown = COLUMNS.map((column) => column.show(column.value(item), item));
    const content = item.failure
      ? [html("td", {}, shown[0]), html("td", { class: "bad", colspan: COLUMNS.length - 1 }, item.failure.slice(0, 160))]
      : cells("td", shown);
    const onclick = () => (location.hash = encodeURIComponent(labelOf(item)));
    return html("tr", { class: item === chosen ? "case chosen" : "case", onclick }, content);
  }));
}

function overview() {
  const sortBy = (column) => () => {
    Object.assign(state, { column, direction: state.column === column ? -state.direction : 1 });
    drawRows();
  };
  const oninput = (event) => {
    state.filter = event.target.value;
    drawRows();
  };
  const heads = COLUMNS.map((column) => html("th", {}, html("button", { onclick: sortBy(column) }, column.head)));
  return [
    html("h2", {}, "Cases"),
    note("Savings are shares of eager's peak. MODeL's are read off its paper's Figure 8, for float32 and SGD; its MobileNet ",
      "and text models may not be comparable. Choose a case to see it below."),
    html("input", { type: "search", placeholder: "Filter, such as: resnet train", "aria-label": "Filter cases", oninput }),
    html("div", { class: "card scroll" }, html("table", {}, html("thead", {}, html("tr", {}, heads)), caseRows)),
  ];
}

function ownersCard(picture) {
  const total = (sizes) => sizes.reduce((sum, size) => sum + size, 0);
  const most = Math.max(1, ...picture.owners.map(([, sizes]) => total(sizes)));
  const part = (size, kind) =>
    html("span", { style: `width:${(100 * size) / most}%;background:${kindColour(kind)}`, title: `${DATA.kinds[kind]}: ${bytes(size)}` });
  const rows = picture.owners.map(([name, sizes]) => [name, html("div", { class: "bar" }, sizes.map(part)), bytes(total(sizes))]);
  return card("Alive at the peak, by module", picture.peak_in && `The peak is in ${picture.peak_in}.`, table(null, rows));
}

function planCards(item, picture) {
  const [eager] = item.pictures;
  const most = 1.04 * Math.max(eager.peak_bytes, picture.peak_bytes);
  const { arena } = picture;
  const cost = picture.recomputed + picture.spilled === 0 ? "The same operators in another order." :
    `${picture.recomputed} recomputations and ${picture.spilled} spills add ${percent(picture.overhead)} to the time.`;
  return [
    card(`Eager: ${bytes(eager.peak_bytes)}`, `${seconds(item.row["simulated.time"])} a step.`, memoryChart(eager, most, DATA)),
    card(`${picture.title}: ${bytes(picture.peak_bytes)}`, cost, memoryChart(picture, most, DATA)),
    ownersCard(picture),
    arena && card(`The arena: ${bytes(arena.size_bytes)}`,
      `Address against time, for ${arena.rectangles.length < arena.blocks ? `the largest ${arena.rectangles.length} of` : "all"} ${arena.blocks} blocks. ` +
      `With all that is outside it, the promise is ${bytes(picture.promise_bytes)}.`, arenaChart(picture, DATA)),
  ];
}

function solverCards(item) {
  const { row, tradeoffs } = item;
  const free = (name, head) => row[`${head}.method`] && [name, bytes(row[`${head}.peak_mem_usage`] * GIB), "–",
    row[`${head}.method`], percent(row[`${head}.gap`], 2), seconds(row[`${head}.solver_time`])];
  const swept = tradeoffs.map((point) => [
    `${LEVERS[point.lever]} ${percent(point.clipped ? point.reached : point.saving, 0)}${point.clipped ? "*" : ""}`,
    bytes(point.arena_peak_bytes), percent(point.overhead), point.solve?.method ?? "–",
    html("span", { title: `The bound holds for ${point.solve?.bound_for}` }, percent(point.gap, 0)), seconds(point.elapsed_s),
  ]);
  const solves = [free("Order", "node_ordering"), free("Addresses", "address_generation"), ...swept].filter(Boolean);
  const runs = Object.entries(item.runs).map(([name, run]) => [name, run.status, bytes(run.measured_peak_bytes),
    bytes(run.promised_peak_bytes), seconds(run.measured_time_s), seconds(run.predicted_time_s)]);
  const reasons = new Set(Object.values(item.runs).map((run) => run.reason).filter(Boolean));
  return [
    tradeoffs.length > 0 && card("Added time against memory", "Each point is a complete, placed plan that the checker passed.",
      tradeoffChart(tradeoffs, item.pictures[1].promise_bytes, LEVERS),
      legend(Object.entries(LEVERS).map(([lever, name]) => swatch(`var(--${lever})`, name)))),
    card("Bounds and gaps", "A gap is the share of the peak, or of the added time, that is not proven necessary. " +
      "Savings are of the reordered peak; * is the most that was found.",
      table(["Plan", "Peak", "Added time", "Method", "Gap", "Solved in"], solves)),
    runs.length > 0 && card("Measured beside eager", [...reasons].join("; "),
      table(["Plan", "Verdict", "Measured peak", "Promised", "Measured time", "Predicted"], runs)),
  ];
}

function drawCase(shown = 1) {
  const item = chosenCase();
  const { row, pictures } = item;
  const tab = (picture, at) => html("button", { "aria-pressed": at + 1 === shown, onclick: () => drawCase(at + 1) }, picture.title);
  detail.replaceChildren();
  fill(detail, {}, [
    html("h2", {}, `${row.model}, ${row.mode}, batch ${row.batch_size}`),
    item.failure && html("p", { class: "bad" }, item.failure),
    pictures.length > 0 && [
      note(`${row.operators.toLocaleString("en")} operators on ${row.hardware || row.device}. Figures are ${row.basis} unless marked as measured.`),
      html("div", { class: "tabs" }, pictures.slice(1).map(tab)),
      legend(DATA.kinds.map((name, kind) => swatch(kindColour(kind), name))),
      html("div", { class: "grid" }, planCards(item, pictures[shown]), solverCards(item)),
    ],
  ]);
}

fill(document.querySelector("main"), {}, [headline(), overview(), detail]);
addEventListener("hashchange", () => {
  drawRows();
  drawCase();
  detail.scrollIntoView({ behavior: "smooth" });
});
drawRows();
drawCase();
