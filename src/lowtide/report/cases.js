// The table of cases, with its filter and its order.

const leverColumn = ([way, name]) => ({
  key: way, way, head: name, major: way === LEADING_WAY,
  value: (item) => headlineOf(item, way) && gainOf(item, headlineOf(item, way)).saved,
  show: orDash((saved, item) => {
    const plan = headlineOf(item, way);
    return [plan.cut_short && html("abbr", { title: CUT_SHORT }, "*"), html("b", {}, percent(saved)),
      way !== "order" && html("span", { class: "cost" }, isUnused(plan) ? "not used" : added(gainOf(item, plan).overhead))];
  }),
});
const cellColumn = (key, head, name, show) => ({ key, head, value: ({ row }) => row[name], show });
function verdictOf({ runs }) {
  const statuses = Object.values(runs).map((run) => run.status);
  return statuses.includes("FAIL") ? "FAIL" : statuses.includes("SUCCESS") ? "same bits" : null;
}
const [ORDER_COLUMN, ...LEVER_COLUMNS] = Object.entries(WAYS).map(leverColumn);

// A phone shows the `major` columns and the one that is sorted by, until it is asked for all. Until then the basis
// stands under the case's name.
const COLUMNS = [
  { key: "case", head: "Case", major: true, value: titleOf, show: (title, item) => linkTo(item, title) },
  { key: "eager", head: "Eager's peak", major: true, value: (item) => item.eager_bytes, show: (size) => bytes(size) },
  ORDER_COLUMN,
  { key: "model", head: "MODeL (published)", value: (item) => item.published?.saving,
    show: orDash((saving, { published }) => html("span", { title: published.doubt }, published.at_least && "≥", percent(saving), published.doubt && "?")) },
  ...LEVER_COLUMNS,
  cellColumn("gap", "Order's gap", "node_ordering.gap", (gap) => percent(gap, 2)),
  cellColumn("gaps", "Arena's gaps", "address_generation.fragmentation", (share) => percent(share, 2)),
  cellColumn("reserved", "CUDA reserved (measured)", "profile.peak_mem_usage", (size) => bytes(size * GIB)),
  { key: "basis", head: "Basis", value: (item) => (item.plans.length ? basisOf([item], isHeadline) : null), show: (basis) => basis && tag(basis) },
  { key: "run", head: "Real run", value: verdictOf, show: (verdict) => verdict ?? "–" },
].filter((column) => CASES.some((item) => column.value(item) != null));

const caseRows = html("tbody", {});
const tally = html("span", { class: "note", role: "status" });
const filter = html("input", { type: "search", placeholder: "Filter, such as: resnet train 32", "aria-label": "Filter cases",
  oninput: () => (remember({ filter: filter.value }), drawRows()) });
const heads = COLUMNS.map((column) => html("th", { scope: "col" }, html("button", { onclick: () => sortBy(column) }, column.head)));
const linkedCase = () => CASES.find((item) => idOf(item) === state.get("case"));
const chosenCase = () => linkedCase() ?? FEATURED?.item ?? CASES[0];
const sortedColumn = () => COLUMNS.find(({ key }) => key === state.get("sort")?.replace(/^-/, ""));

function sortBy({ key }) {
  const first = key === "case" ? key : `-${key}`;
  remember({ sort: state.get("sort") !== first ? first : key === "case" ? `-${key}` : key });
  drawRows();
}

// Names are spelt in many ways: ResNet 18, resnet-18, OPT 1.3B. A word may be any part of a case's title, and a number
// must be whole in it. A number that is some case's batch size means that, unless it ends the word before it.
const wordsOf = (text) => text.toLowerCase().replace(/(\d)_(?=\d)/g, "$1.").split(/[\s,_-]+/).filter(Boolean);
function matches(item, words) {
  const name = wordsOf(item.row.model);
  const title = [name.join(""), ...wordsOf(`${titleOf(item)} ${item.failure ? "failed" : ""}`)];
  const numbers = name.join(" ").match(/\d+(\.\d+)?/g) ?? [];
  const endsWord = (word, at) => at > 0 && title[0].split(words[at - 1] + word).slice(1).some((rest) => !/^[\d.]/.test(rest));
  return words.every((word, at) => {
    if (!/^\d+(\.\d+)?$/.test(word)) return title.some((each) => each.includes(word));
    if ([item.row.batch_size, ranksOf(item) && item.row.ranks].includes(Number(word)) || endsWord(word, at)) return true;
    return !CASES.some(({ row }) => row.batch_size === Number(word)) && numbers.some((each) => `${each}.`.startsWith(`${word}.`));
  });
}

// Empty cells sort last.
function listed() {
  const found = CASES.filter((item) => matches(item, wordsOf(filter.value)));
  const [sort, column] = [state.get("sort"), sortedColumn()];
  if (!column) return found;
  const collator = new Intl.Collator("en", { numeric: true });
  return found.sort((...pair) => {
    const [a, b] = pair.map(column.value);
    if (a == null || b == null) return (a == null) - (b == null);
    return (sort.startsWith("-") ? -1 : 1) * (typeof a === "string" ? collator.compare(a, b) : a - b);
  });
}

function drawRows() {
  const [items, chosen, sorted] = [listed(), chosenCase(), sortedColumn()];
  const direction = state.get("sort")?.startsWith("-") ? "descending" : "ascending";
  const rank = (cell, at) => cell.classList.toggle("minor", !COLUMNS[at].major && COLUMNS[at] !== sorted);
  heads.forEach((head, at) => head.setAttribute("aria-sort", COLUMNS[at] === sorted ? direction : "none"));
  heads.forEach(rank);
  tally.textContent = `${items.length} of ${counted(CASES.length, "case")}`;
  refill(caseRows, items.map((item) => {
    const [name, ...values] = COLUMNS.map((column) => column.show(column.value(item), item));
    const marks = [item.failure && html("span", { class: "tag bad" }, "failed"),
      item.plans.length > 0 && html("span", { class: "basis" }, tag(basisOf([item], isHeadline)))];
    const line = tableRow([[name, marks], ...(item.plans.length ? values : [])]);
    [...line.cells].forEach(rank);
    [...line.cells].forEach((cell, at) => {
      const plan = headlineOf(item, COLUMNS[at].way);
      if (plan) cell.addEventListener("click", goOnClick({ case: idOf(item), plan: plan.key }));
    });
    const cause = !item.plans.length && html("td", { class: "bad cause", colspan: Math.max(1, values.length) }, item.failure?.slice(0, 160));
    return fill(line, { "aria-current": item === chosen, onclick: goOnClick({ case: idOf(item) }) }, [cause]);
  }));
}

function casesSection() {
  const listedCases = html("div", { class: "card cases" },
    scroller("Cases", html("table", {}, html("thead", {}, html("tr", {}, heads)), caseRows)));
  const all = html("input", { type: "checkbox", onchange: () => listedCases.classList.toggle("all", all.checked) });
  return html("section", {},
    html("h2", {}, "Cases"),
    note(GAINS, " Choose a case, or one of its savings, to see it below. ",
      CASES.some((item) => item.plans.some((plan) => plan.headline && plan.cut_short)) && "A star marks a plan that a longer timeout may improve. ",
      CASES.some((item) => item.published?.doubt) && "A figure of MODeL's with a question mark may not be comparable."),
    html("div", { class: "controls" }, filter, tally, html("label", { class: "narrow" }, all, "All columns")),
    listedCases);
}
