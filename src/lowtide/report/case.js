// One case: its curves, the choice of a plan, and its real runs. Only the chosen case is ever unpacked and drawn.

function aboutCase(item) {
  const { row } = item;
  const settings = kept([row.dtype, row.autocast && `autocast to ${row.autocast}`, row.mode === "train" && row.optimizer,
    row.mode === "train" && row.clip && "clipping", row.seq_len && `sequences of ${row.seq_len}`, row.options]);
  return note(kept([
    row.operators != null && `${[counted(row.operators, "operator"), ...settings].join(", ")}.`,
    item.abstract && "Sizes and times are the graph file's, and its own order stands for eager.",
    ranksOf(item) && `Memory is per rank, of ${row.ranks}.`,
  ]).join(" "));
}

const remarksOn = (item, plan) => [
  isUnused(plan) && html("span", { class: "tag" }, UNUSED[plan.way]),
  plan.missed && html("span", { class: "tag", title: "This is the lowest peak that the search found." }, "target missed"),
  cutShort(plan),
  item.runs[plan.key]?.status === "SUCCESS" && html("span", { class: "tag measured" }, "was run"),
  item.runs[plan.key]?.status === "FAIL" && html("span", { class: "tag bad" }, "run failed"),
];

// Each of the three ways to pick a plan has a `node`, and a `mark` that shows which plan is picked.
function curvesPicker(item, pick) {
  const points = new Map(item.plans.map((plan) => [plan, {
    plan, way: plan.way, value: plan.size_bytes, overhead: plan.overhead, caption: plan.asked && "your plan",
    label: `${nameOf(plan)}: ${sizeAndTime(plan)}`,
    about: [html("b", {}, nameOf(plan)), `: ${sizeAndTime(plan)}`, remarksOn(item, plan)],
  }]));
  const pointsOf = (way) => plansOf(item, way).map((plan) => points.get(plan));
  const levers = LEVERS.filter((lever) => pointsOf(lever).length);
  if (!levers.length) return null;
  const curves = Object.fromEntries(levers.map((lever) => [lever, [...pointsOf("order"), ...pointsOf(lever)]]));
  if (pointsOf("asked").length) curves.asked = pointsOf("asked");
  const x = { ...byteAxis(1.05 * Math.max(item.eager_bytes, ...item.plans.map((plan) => plan.size_bytes))), caption: "peak memory" };
  const asked = askedOf(item);
  const crowded = asked && Math.abs(x.at(item.eager_bytes - asked.size_bytes)) < 0.2 && asked.overhead < 0.005;
  const eager = { value: item.eager_bytes, overhead: 0, caption: !crowded && "eager" };
  const { nodes, mark } = curvesChart("Added time against peak memory", x, curves, [eager], (point) => pick(point.plan));
  const withSpills = item.plans.some(spills);
  const node = card("Memory against time", basisOf([item], anyPlan),
    note("Each point is a plan. Click or tap one, or use the arrow keys. Where points overlap, click again for the next."),
    nodes, withSpills && note(transfersOf(item)));
  return { node, mark: (plan) => mark(points.get(plan)) };
}

function tablePicker(item, pick) {
  if (item.plans.length < 2) return null;
  const line = (plan) => [[html("button", {}, nameOf(plan)), remarksOn(item, plan)],
    bytes(plan.size_bytes), percent(savedBy(item, plan)), plan.way !== "order" ? percent(belowReordered(item, plan)) : "–", added(plan.overhead)];
  const listed = table(["Plan", "Peak", "Below eager", "Below reordered", "Time"], item.plans.map(line));
  const rows = [...listed.querySelectorAll("tbody tr")];
  rows.forEach((row, at) => row.addEventListener("click", () => pick(item.plans[at])));
  const node = card("Every plan", basisOf([item], anyPlan),
    note("A target is the share to take off the reordered peak."), listed);
  node.classList.add("plans");
  function mark(plan) {
    rows.forEach((row, at) => row.setAttribute("aria-current", item.plans[at] === plan));
    const [row, box] = [rows[item.plans.indexOf(plan)], listed].map((each) => each.getBoundingClientRect());
    if (row.top < box.top + 28 || row.bottom > box.bottom) listed.scrollTop += row.top - box.top - box.height / 2;
  }
  return { node, mark };
}

// A tab for each way. It shows the picked plan if that is its own, and otherwise the plan that stands for the way.
function tabsPicker(item, pick) {
  const shown = item.plans.filter((plan) => plan.headline);
  const tabs = shown.map((_, at) => html("button", { onclick: () => pick(shown[at]) }));
  const mark = (picked) => tabs.forEach((tab, at) => {
    const plan = (shown[at] = shown[at].way === picked.way ? picked : headlineOf(item, shown[at].way));
    tab.setAttribute("aria-pressed", plan === picked);
    refill(tab, html("b", {}, wayOf(plan)), cutShort(plan), html("small", {}, sizeAndTime(plan)));
  });
  return { node: html("div", { class: "tabs", role: "group", "aria-label": "Plan" }, tabs), mark };
}

function runsCard(item) {
  const runs = Object.entries(item.runs);
  const verdict = ({ status }) => ({ SUCCESS: "same bits", FAIL: html("b", { class: "bad" }, "FAIL") })[status] ?? "not run";
  const line = ([key, run]) => {
    const plan = item.plans.find((each) => each.key === key);
    return [plan ? nameOf(plan) : key, verdict(run), bytes(run.measured_peak_bytes), bytes(plan?.size_bytes),
      seconds(run.measured_time_s), seconds(run.predicted_time_s)];
  };
  const reasons = distinct(runs.map(([, run]) => run.reason)).join("; ");
  if (!runs.some(([, run]) => ["SUCCESS", "FAIL"].includes(run.status))) {
    return wide(note("No plan of this case was run beside eager", reasons ? `: ${reasons}` : "."));
  }
  const basis = basisOf([item], (plan) => plan.key in item.runs);
  return wide(card("Run beside eager", "measured", note(reasons),
    note("What a process uses also holds Python's objects and the libraries' buffers: some MiB, which no plan counts."),
    table(["Plan", "Result", "Measured use", `Plan's peak, ${basis}`, "Measured time", `Plan's time, ${basis}`], runs.map(line))));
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

// The plan that a link names, by its key or by its lever. Failing that, the nearest plan of that lever, or the usual one.
function planFor(item, wanted) {
  const usual = askedOf(item) ?? headlineOf(item, LEADING_WAY) ?? headlineOf(item, "order");
  const exact = wanted ? item.plans.find((plan) => plan.key === wanted) ?? headlineOf(item, wanted) : usual;
  if (exact) return { plan: exact, exact: true };
  const [, way, target] = wanted.match(/^(\w+)-(.+)$/) ?? [];
  return { plan: leastBy(plansOf(item, way), (plan) => Math.abs(plan.target - target)) ?? usual, exact: false };
}

// Fills `body`, and so needs it to be on the page. `details` are the case's, unpacked.
function drawCaseInto(body, item, details) {
  const failure = item.failure && html("pre", { class: "failure" }, item.failure);
  if (!item.plans.length) return refill(body, aboutCase(item), failure);
  const { plan, exact } = planFor(item, state.get("plan"));
  const missing = !exact && notice(`This case has no plan “${state.get("plan")}”. Shown instead: ${nameOf(plan)}.`);
  const cards = html("div", { id: "plan" });
  function pick(picked) {
    body.querySelectorAll(".notice").forEach((each) => each.remove());
    remember({ case: !SINGLE && idOf(item), plan: picked.key });
    show(picked);
  }
  const [tabs, ...others] = kept([tabsPicker, curvesPicker, tablePicker].map((picker) => picker(item, pick)));
  function show(picked) {
    refill(cards, planCards(item, picked, details));
    for (const picker of [tabs, ...others]) picker.mark(picked);
  }
  refill(body, aboutCase(item), failure, missing, tabs.node, grid(others.map(({ node }) => node)), cards,
    grid(runsCard(item), allocatorCard(item)));
  show(plan);
}
