// The top of the page: what was saved, by which lever, at what cost in time, and what MODeL saved.

const TRAINING = PLANNED.filter((item) => item.row.mode === "train");
const LEADING = TRAINING.length ? TRAINING : PLANNED;
const LEADING_WAY = ["remat", "joint", "spill"].find((way) => typical(LEADING, way)?.saved > typical(LEADING, "order")?.saved) ?? "order";
const SINGLE = CASES.length === 1;
const change = (saved) => `${rounded(Math.abs(saved))} ${saved < -0.0005 ? "more" : "less"}`;
const rounded = (share) => percent(share, share < 0.0995 ? 1 : 0);
const price = (overhead) => `${overhead < 1e-9 ? "no" : overhead < 0.001 ? "under 0.1%" : rounded(overhead)} more time`;

function finding() {
  if (!PLANNED.length) return ["No case was planned", "Each is listed below with its cause."];
  const [first] = LEADING;
  if (SINGLE && first.asked) {
    const { promise_bytes, overhead } = first.pictures[1];
    const budget = first.row.budget ? `for the budget ${first.row.budget}` : "with no budget";
    return [`${change(savedOf(first, promise_bytes))} memory for ${price(overhead)}`,
      `Your plan ${budget} needs ${bytes(promise_bytes)} where ${first.abstract ? "the graph's own order" : "eager"} needs ${bytes(eagerBytes(first))}.`];
  }
  const { saved, overhead } = typical(LEADING, LEADING_WAY);
  const among = LEADING.length > 1 ? `The median of ${counted(LEADING.length, TRAINING.length ? "training case" : "case")}` : titleOf(first);
  return [`${change(saved)} memory for ${price(overhead)}`,
    `${among}, by ${LEADING_WAY === "joint" ? "recomputing and spilling" : WAYS[LEADING_WAY].toLowerCase()}, against eager PyTorch's peak.`];
}

function header() {
  const [title, sentence] = finding();
  const models = distinct(CASES.map(({ row }) => row.model));
  const subject = SINGLE ? titleOf(CASES[0]) : `${counted(models.length, "model")}, ${counted(CASES.length, "case")}`;
  const verified = CASES.flatMap((item) => Object.values(item.runs)).filter((run) => run.status === "SUCCESS").length;
  const spills = PLANNED[0]?.asked ? PLANNED[0].pictures[1].spills > 0 : spillsIn(LEADING_WAY);
  document.title = `lowtide: ${subject}`;
  return html("header", {},
    html("p", { class: "eyebrow" }, html("b", {}, "lowtide"), subject),
    html("h1", {}, title),
    html("p", { class: "lead" }, sentence, " ", PLANNED.length > 0 && tag(basisOf(LEADING, spills))),
    note(kept([
      distinct(PLANNED.map((item) => !item.abstract && (item.row.hardware || item.row.device))).map((name) => `Device: ${name}.`),
      CASES.some(ranksOf) && "Memory is per rank.",
      verified > 0 && `${counted(verified, "plan")} ran beside eager and gave the same bits.`,
    ]).join(" ")));
}

function failures() {
  const failed = CASES.filter((item) => item.failure);
  const line = (item) => html("li", {}, linkTo(item, titleOf(item)), ": ", item.failure.slice(0, 240));
  return failed.length > 0 && html("details", { class: "failure", open: failed.length <= 3 ? "" : null },
    html("summary", {}, `${failed.length} of ${counted(CASES.length, "case")} failed`), html("ul", {}, failed.map(line)));
}

function leverCards() {
  const cards = Object.entries(WAYS).map(([way, name]) => {
    const found = typical(LEADING, way);
    return found && card(name, basisOf(LEADING, spillsIn(way)),
      html("p", { class: "figure" }, change(found.saved)),
      bar([Math.min(1, 1 - found.saved), `var(--${way})`, "The peak, as a share of eager's"]),
      html("p", { class: "price" }, `for ${price(found.overhead)}`),
      note(LEADING.length > 1 ? `Cases save ${percent(found.least, 0)} to ${percent(found.most, 0)}` +
        (found.dearest > 0 ? `, for at most ${price(found.dearest)}.` : ".")
        : `The peak is ${bytes(outcome(LEADING[0], way).size)}.`));
  });
  return [
    html("div", { class: "levers" }, cards),
    LEVERS.length > 0 && note("Reordering runs the same operators in a better order. Recomputing drops activations and makes ",
      "them again; spilling moves tensors off the device and back. These aim to take up to another ",
      `${percent(DATA.aim, 0)} off the reordered peak, and stop at the lowest peak that they find.`,
      LEADING.length > 1 ? " Each saving is a median, and its time is the median of the cases that save that much or more."
        : LEVERS.some(spillsIn) && ` ${transfersOf(LEADING[0])}`),
  ];
}

function publishedCard() {
  const items = PLANNED.filter((item) => item.published);
  if (!items.length) {
    return !SINGLE && note("MODeL's figures are not shown, as no case here has its models and settings: training at batch 1 or 32, ",
      "in float32 with plain SGD.");
  }
  const ours = (item) => outcome(item, "order").saved;
  const most = Math.max(0.01, ...items.flatMap((item) => [ours(item), item.published.saving]));
  const doubts = distinct(items.map((item) => item.published.doubt)).sort();
  const sign = (doubt) => (doubt ? "†‡"[doubts.indexOf(doubt)] : "");
  const line = (item) => [
    [linkTo(item, item.row.model), sign(item.published.doubt)],
    html("span", { class: "pair" }, bar([ours(item) / most, "var(--order)"]), bar([item.published.saving / most, "var(--theirs)"])),
    [html("b", {}, percent(ours(item))), html("span", { class: "theirs" }, item.published.at_least && "≥", percent(item.published.saving))],
  ];
  const batches = distinct(items.map(({ row }) => row.batch_size)).sort((a, b) => a - b);
  return card("Saved by reordering alone, beside MODeL", basisOf(items),
    legend(swatch("var(--order)", "lowtide"), swatch("var(--theirs)", "MODeL, as published")),
    html("div", { class: "columns" }, batches.map((batch) => html("div", {}, html("h4", {}, `Training, batch ${batch}`),
      bars(items.filter(({ row }) => row.batch_size === batch).map(line))))),
    note("MODeL: Steiner et al., ICML 2023, read off its Figure 8 to ±0.5 points. Each saving is a share of the peak in PyTorch's ",
      "own order; the graphs and PyTorch versions differ. ", doubts.map((doubt) => `${sign(doubt)} May not be comparable: ${doubt}. `)));
}

function settingsCard() {
  const setting = ({ row }) => `${row.mode}, batch ${row.batch_size}`;
  const line = (name) => {
    const items = PLANNED.filter((item) => setting(item) === name);
    const cell = (way) => {
      const found = typical(items, way);
      return found ? [html("b", {}, percent(found.saved)), html("small", {}, way === "order" ? "same work" : added(found.overhead))] : "–";
    };
    return [[name, html("small", {}, counted(items.length, "case"))], ...Object.keys(WAYS).map(cell)];
  };
  return card("By mode and batch size", basisOf(PLANNED, LEVERS.some(spillsIn)),
    note("The median share of eager's peak saved, and under it the time added."),
    table(["Setting", ...Object.values(WAYS)], distinct([...TRAINING, ...PLANNED].map(setting)).map(line)));
}

// A target's median is shown only where most cases reach it, so that the easy ones do not speak for all.
function pricesCard() {
  const curve = (lever) => {
    const swept = LEADING.filter((item) => pointsOf(item, lever).length);
    return kept(DATA.savings.map((saving) => {
      const cost = (item) => pointsOf(item, lever).find((point) => point.saving === saving && !point.clipped)?.overhead ?? Infinity;
      const overhead = median(swept.map(cost));
      const met = swept.filter((item) => cost(item) < Infinity).length;
      return Number.isFinite(overhead) && { saving, overhead, met, of: swept.length };
    })).map(({ saving, overhead, met, of }) =>
      [saving, overhead, `${DATA.levers[lever]}: ${percent(saving, 0)} for ${added(overhead)}; ${met} of ${of} cases reach it`]);
  };
  const curves = Object.fromEntries(LEVERS.map((lever) => [lever, [[0, 0, "Reordering"], ...curve(lever)]]));
  const most = Math.max(0, ...Object.values(curves).flat().map(([saving]) => saving));
  return most > 0 && card("What each saving costs", basisOf(LEADING, LEVERS.some(spillsIn)),
    note(`Time added in the median ${TRAINING.length ? "training " : ""}case. A curve ends where most cases can go no lower.`),
    overheadChart("Added time against memory saved", linearAxis(1.05 * most, (share) => percent(share, 0)),
      "share of the reordered peak saved", curves));
}

function opening() {
  const many = PLANNED.length > 1;
  return [header(), !SINGLE && failures(), PLANNED.length > 0 &&
    [leverCards(), grid(wide(publishedCard()), many && [settingsCard(), pricesCard()])]];
}
