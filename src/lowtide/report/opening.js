// The top of the page: what lowtide is, what was saved, by which levers, at what cost in time, and what MODeL saved.

const ABOUT = "lowtide makes a PyTorch step fit in less memory. It plans the order of the operators, and which tensors to " +
  "recompute or move off the device. This page sets its plans beside eager, which is PyTorch as it usually runs.";
const MEANINGS = {
  order: "Reordering runs the same operators in a better order.",
  remat: "Recomputing drops activations and makes them again.",
  spill: "Spilling moves tensors off the device and back.",
  joint: "Both may recompute and spill.",
  offload: "Offloading may also keep weights and optimizer state away between steps.",
  tiles: "Tiles run a large operator a part at a time, and may recompute too.",
};
const ALLOWED = { remat: "recomputing", spill: "spilling", joint: "recomputing and spilling", tiles: "tiles and recomputing",
  offload: "recomputing, spilling and offloading" };

// `all` is sorted by saving.
function rangeOf(all) {
  const dearest = Math.max(...all.map((each) => each.overhead));
  return `${percent(all[0].saved, 0)} to ${percent(all.at(-1).saved, 0)}${dearest > 0 ? `, for at most ${price(dearest)}` : ""}`;
}
const sweptWith = (lever) => LEADING.filter((item) => plansOf(item, lever).length);

function finding() {
  if (!FEATURED) return ["No case was planned", "Each is listed below with its cause."];
  const { item, plan, all } = FEATURED;
  const subject = plan.asked ? `Your plan ${item.row.budget ? `for the budget ${item.row.budget}` : "with no budget"}`
    : ["The plan for ", linkToPlan(FEATURED, titleOf(item))];
  const among = all?.length > 1 && ` By saving, that is the middle one of ${counted(all.length, TRAINING.length ? "training case" : "case")}` +
    `${ALLOWED[plan.way] ? `, each with ${ALLOWED[plan.way]} allowed` : ""}. They save ${rangeOf(all)}.`;
  return [`${change(savedBy(item, plan))} memory for ${price(plan.overhead)}`, [
    subject, ` needs ${bytes(plan.size_bytes)} where ${item.abstract ? "the graph's own order" : "eager"} needs `,
    `${bytes(item.eager_bytes)}, ${creditOf(item, plan)}.`, among, plan.uses.inexact > 0 && ` ${INEXACT}`, plan.cut_short && ` ${CUT_SHORT}`,
  ]];
}

// The solver's settings are the same in every row. A page for one model has none, and only its plans say what found them.
function solverOf() {
  const [{ row }, plans] = [PLANNED[0], PLANNED.flatMap((item) => item.plans)];
  const byIlp = plans.filter((plan) => plan.ilp);
  const name = byIlp[0]?.ilp ?? row["solver.name"];
  const share = `${byIlp.length || "none"} of ${counted(plans.length, "plan")}`;
  return [
    row["solver.method"] === "ilp" ? `Plans came from the ILP solver ${name}, with no search; it improved on its start in ${share}.`
      : `Plans came from the search${name ? `; the ILP solver ${name} improved ${share}` : ", with no ILP solver"}.`,
    row["solver.timeout"] != null && `Timeout: ${seconds(row["solver.timeout"])} of work for each solve.`,
    row["solver.seed"] != null && `Seed: ${row["solver.seed"]}.`,
  ];
}

function header() {
  const [title, sentence] = finding();
  const models = distinct(CASES.map(({ row }) => row.model));
  const subject = SINGLE ? titleOf(CASES[0]) : `${counted(models.length, "model")}, ${counted(CASES.length, "case")}`;
  const verified = CASES.flatMap((item) => Object.values(item.runs)).filter((run) => run.status === "SUCCESS").length;
  document.title = `lowtide: ${subject}`;
  return html("header", {},
    html("p", { class: "eyebrow" }, html("b", {}, "lowtide"), subject),
    html("p", { class: "about" }, ABOUT),
    html("h1", {}, title),
    html("p", { class: "lead" }, sentence, " ", FEATURED && tag(basisOfPlan(FEATURED.item, FEATURED.plan))),
    note(kept([
      distinct(PLANNED.map((item) => !item.abstract && (item.row.hardware || item.row.device))).map((name) => `Device: ${name}.`),
      CASES.some(ranksOf) && "Memory is per rank.",
      verified > 0 && `${counted(verified, "plan")} ran beside eager and gave the same bits.`,
      PLANNED.length > 0 && solverOf(),
    ]).join(" ")));
}

function failures() {
  const failed = CASES.filter((item) => item.failure);
  const line = (item) => html("li", {}, linkTo(item, titleOf(item)), ": ", item.failure.slice(0, 240));
  return failed.length > 0 && html("details", { class: "failure", open: failed.length <= 3 ? "" : null },
    html("summary", {}, `${failed.length} of ${counted(CASES.length, "case")} failed`), html("ul", {}, failed.map(line)));
}

function leverCard([way, name]) {
  const found = typical(LEADING, way);
  if (!found) return null;
  const { item, plan, saved, overhead, all } = found;
  const inAll = way !== "order" && savedBy(item, plan) > 0.0005 && `, ${rounded(savedBy(item, plan))} below eager in all`;
  return card(name, basisOfPlan(item, plan),
    html("p", { class: "figure" }, isUnused(plan) ? "Not used" : change(saved)),
    bar([Math.min(1, 1 - saved), `var(--${way})`, `The peak, as a share of ${way === "order" ? "eager's" : "the reordered one"}`]),
    html("p", { class: "price" },
      isUnused(plan) ? `The plan ${UNUSED[way]}` : `than ${way === "order" ? "eager" : "reordering"}, for ${price(overhead)}`, cutShort(plan)),
    note(linkToPlan(found, !SINGLE && `${titleOf(item)}: `, bytes(plan.size_bytes)), inAll, `, ${creditOf(item, plan)}.`),
    all.length > 1 && note(`Cases save ${rangeOf(all)}.`),
    all.length < LEADING.length && note(`From ${all.length} of ${counted(LEADING.length, "case")}: the others have no such plan.`));
}

const leverCards = () => [
  html("div", { class: "levers" }, Object.entries(WAYS).map(leverCard)),
  note(kept([
    Object.keys(WAYS).map((way) => MEANINGS[way]),
    LEVERS.length > 0 && `Beyond reordering, each card's plan aims to take up to ${percent(DATA.aim, 0)} off the reordered peak.`,
    LEADING.length > 1 && "Each card shows its middle case by saving, with that case's own time.",
  ]).join(" ")),
];

function publishedCard() {
  const items = PLANNED.filter((item) => item.published);
  if (!items.length) {
    return !SINGLE && note("MODeL's figures are not shown, as no case here has its models and settings: training at batch 1 or 32, ",
      "in float32 with plain SGD.");
  }
  const ours = (item) => savedBy(item, headlineOf(item, "order"));
  const most = Math.max(0.01, ...items.flatMap((item) => [ours(item), item.published.saving]));
  const doubts = distinct(items.map((item) => item.published.doubt)).sort();
  const sign = (doubt) => (doubt ? "†‡"[doubts.indexOf(doubt)] : "");
  const line = (item) => [
    [linkToPlan({ item, plan: headlineOf(item, "order") }, item.row.model), sign(item.published.doubt), cutShort(headlineOf(item, "order"))],
    html("span", { class: "pair" }, bar([ours(item) / most, "var(--order)"]), bar([item.published.saving / most, "var(--theirs)"])),
    [html("b", {}, percent(ours(item))), html("span", { class: "theirs" }, item.published.at_least && "≥", percent(item.published.saving))],
  ];
  const batches = distinct(items.map(({ row }) => row.batch_size)).sort((a, b) => a - b);
  return card("Saved by reordering alone, beside MODeL", null,
    legend(swatch("var(--order)", "lowtide ", tag(basisOf(items))), swatch("var(--theirs)", "MODeL ", tag("published"))),
    html("div", { class: "columns" }, batches.map((batch) => html("div", {}, html("h4", {}, `Training, batch ${batch}`),
      bars(items.filter(({ row }) => row.batch_size === batch).map(line))))),
    note("MODeL is an earlier planner (Steiner et al., ICML 2023); its figures are read off its Figure 8 to ±0.5 points. Each ",
      "saving is a share of the peak in PyTorch's own order, and the arena's gaps count against lowtide's. The graphs and ",
      "PyTorch versions differ. ", doubts.map((doubt) => `${sign(doubt)} May not be comparable: ${doubt}. `)));
}

function settingsCard() {
  const setting = ({ row }) => `${row.mode}, batch ${row.batch_size}`;
  const line = (name) => {
    const items = PLANNED.filter((item) => setting(item) === name);
    const cell = (way) => {
      const found = typical(items, way);
      return found ? [linkToPlan(found, html("b", {}, percent(found.saved))),
        html("small", {}, added(found.overhead)), cutShort(found.plan)] : "–";
    };
    return [[name, html("small", {}, counted(items.length, "case"))], ...Object.keys(WAYS).map(cell)];
  };
  return card("By mode and batch size", basisOf(PLANNED, isHeadline),
    note("The middle case by saving, and under that its added time. ", GAINS),
    table(["Setting", ...Object.values(WAYS)], distinct([...TRAINING, ...PLANNED].map(setting)).map(line)));
}

// The time for which most cases reach a target. Those that miss it count too, so that the easy ones do not speak for all.
function priceOfTarget(lever, target) {
  const swept = sweptWith(lever);
  const meets = (plan) => plan.reached >= target || (plan.target >= target && !plan.missed);
  const met = swept.map((item) => ({ item, plan: leastBy(plansOf(item, lever).filter(meets), (plan) => plan.overhead) }))
    .filter(({ plan }) => plan).sort((a, b) => a.plan.overhead - b.plan.overhead);
  const middle = met[swept.length >> 1];
  if (!middle) return null;
  const without = met.filter(({ plan }) => plan.overhead <= middle.plan.overhead && isUnused(plan)).length;
  const { overhead } = middle.plan;
  const count = met.filter(({ plan }) => plan.overhead <= overhead).length;
  const label = `${WAYS[lever]}: ${count} of ${counted(swept.length, "case")} save ${digits(100 * target)}% for at most ${added(overhead)} time` +
    (without ? `, ${without} with a plan that ${UNUSED[lever]}` : "");
  const slowest = html("small", {}, "The slowest of them is ", linkToPlan(middle, titleOf(middle.item)), cutShort(middle.plan));
  return { value: target, overhead, label, about: [label, slowest] };
}

function pricesCard() {
  const start = { value: 0, overhead: 0, way: "order", label: "Reordering alone", about: "Reordering alone" };
  const lines = LEVERS.map((lever) => [lever, kept([start, DATA.savings.map((target) => priceOfTarget(lever, target))])]);
  const curves = Object.fromEntries(lines.filter(([, points]) => points.length > 1));
  const caveat = (lever) => (!curves[lever] ? ` ${WAYS[lever]} has no curve, as most cases reach no target with it.`
    : sweptWith(lever).length < LEADING.length && ` The curve for ${WAYS[lever]} is from ${sweptWith(lever).length} of ${counted(LEADING.length, "case")}.`);
  const most = Math.max(0, ...Object.values(curves).flat().map(({ value }) => value));
  const x = { ...linearAxis(1.05 * most, (share) => percent(share, 0)), caption: "share of the reordered peak saved" };
  return most > 0 && card("What each saving costs", basisOf(LEADING, anyPlan),
    note(`The added time for which most ${TRAINING.length ? "training " : ""}cases reach each target. A curve ends where most can go no lower.`,
      LEVERS.map(caveat)),
    curvesChart("Added time against memory saved", x, curves, []).nodes);
}

function opening() {
  const many = PLANNED.length > 1;
  return [header(), !SINGLE && failures(), PLANNED.length > 0 &&
    [leverCards(), grid(wide(publishedCard()), many && [settingsCard(), pricesCard()])]];
}
