// The table of cases and the page's state. The state lives in the address, so that any view can be linked to.

const leverColumn = ([way, name]) => ({
  key: way, head: name, value: (item) => outcome(item, way)?.saved,
  show: orDash((saved, item) => [html("b", {}, percent(saved)), way !== "order" && html("span", { class: "cost" }, added(outcome(item, way).overhead))]),
});
const cellColumn = (key, head, name, show) => ({ key, head, value: ({ row }) => row[name], show });
const verdictOf = (item) => ({ SUCCESS: "same bits", FAIL: "FAIL" })[item.runs.order?.status];
const [ORDER_COLUMN, ...LEVER_COLUMNS] = Object.entries(WAYS).map(leverColumn);
const COLUMNS = [
  { key: "case", head: "Case", value: titleOf, show: (title, item) => linkTo(item, title) },
  { key: "eager", head: "Eager's peak", value: eagerBytes, show: (size) => bytes(size) },
  ORDER_COLUMN,
  { key: "model", head: "MODeL", value: (item) => item.published?.saving,
    show: orDash((saving, { published }) => html("span", { title: published.doubt }, published.at_least && "≥", percent(saving), published.doubt && "?")) },
  ...LEVER_COLUMNS,
  cellColumn("gap", "Order's gap", "node_ordering.gap", (gap) => percent(gap, 2)),
  cellColumn("gaps", "Arena's gaps", "address_generation.fragmentation", (share) => percent(share, 2)),
  cellColumn("reserved", "CUDA reserved (measured)", "profile.peak_mem_usage", (size) => bytes(size * GIB)),
  { key: "basis", head: "Basis", value: (item) => (item.pictures.length ? basisOf([item]) : null), show: (basis) => basis && tag(basis) },
  { key: "run", head: "Real run", value: verdictOf, show: (verdict) => verdict ?? "–" },
].filter((column) => CASES.some((item) => column.value(item) != null));

const savedBy = (item) => outcome(item, LEADING_WAY)?.saved ?? 0;
const TYPICAL_CASE = [...LEADING].sort((a, b) => savedBy(a) - savedBy(b))[LEADING.length >> 1] ?? CASES[0];

let state = new URLSearchParams(location.hash.slice(1));
const caseRows = html("tbody", {});
const tally = html("span", { class: "note", role: "status" });
const heading = html("h2", { tabindex: -1 });
const body = html("div", {});
const filter = html("input", { type: "search", placeholder: "Filter, such as: resnet train 32", "aria-label": "Filter cases",
  oninput: () => (remember("filter", filter.value), drawRows()) });
const heads = COLUMNS.map((column) => html("th", { scope: "col" }, html("button", { onclick: () => sortBy(column) }, column.head)));
const chosenCase = () => CASES.find((item) => idOf(item) === state.get("case")) ?? TYPICAL_CASE;

function remember(name, value, how = "replaceState") {
  if (value) state.set(name, value);
  else state.delete(name);
  try {
    history[how](null, "", `#${state}`);
  } catch {
    // A sandboxed frame has no history; the page works without links.
  }
}

function sortBy({ key }) {
  const first = key === "case" ? key : `-${key}`;
  remember("sort", state.get("sort") !== first ? first : key === "case" ? `-${key}` : key);
  drawRows();
}

// A number is a batch size or a whole part of a name; any other word may be part of one. Empty cells sort last.
function listed() {
  const plain = (text) => text.toLowerCase().replaceAll("_", ".");
  const words = plain(filter.value).split(/[\s,]+/).filter(Boolean);
  const found = CASES.filter((item) => {
    const text = plain(`${titleOf(item)} ${item.failure ? "failed" : ""}`);
    return words.every((word) => (/^\d+$/.test(word) ? text.split(/[\s,]+/) : text).includes(word));
  });
  const sort = state.get("sort") ?? "";
  const column = COLUMNS.find(({ key }) => key === sort.replace(/^-/, ""));
  if (!column) return found;
  const collator = new Intl.Collator("en", { numeric: true });
  return found.sort((...pair) => {
    const [a, b] = pair.map(column.value);
    if (a == null || b == null) return (a == null) - (b == null);
    return (sort.startsWith("-") ? -1 : 1) * (typeof a === "string" ? collator.compare(a, b) : a - b);
  });
}

function drawRows() {
  const [items, chosen] = [listed(), chosenCase()];
  const order = (key) => ({ [key]: "ascending", [`-${key}`]: "descending" })[state.get("sort")] ?? "none";
  heads.forEach((head, at) => head.setAttribute("aria-sort", order(COLUMNS[at].key)));
  tally.textContent = `${items.length} of ${counted(CASES.length, "case")}`;
  refill(caseRows, items.map((item) => {
    const [link, ...values] = COLUMNS.map((column) => column.show(column.value(item), item));
    const named = [link, item.failure && html("span", { class: "tag bad" }, "failed")];
    const line = item.pictures.length ? tableRow([named, ...values]) : fill(tableRow([named]), {},
      [html("td", { class: "bad cause", colspan: Math.max(1, values.length) }, item.failure?.slice(0, 160))]);
    const onclick = (event) => {
      if (event.ctrlKey || event.metaKey || event.shiftKey) return;
      event.preventDefault();
      choose(item);
      heading.focus({ preventScroll: true });
    };
    return fill(line, { "aria-current": item === chosen, onclick }, []);
  }));
}

function drawCase() {
  const item = chosenCase();
  heading.textContent = SINGLE ? "The step in detail" : titleOf(item);
  refill(body, caseBody(item, state.get("plan"), (title) => remember("plan", title)));
}

function choose(item) {
  remember("case", idOf(item), "pushState");
  drawRows();
  drawCase();
  heading.scrollIntoView();
}

function turn(by) {
  const items = listed();
  if (items.length) choose(items.at((Math.max(items.indexOf(chosenCase()), by < 0 ? 0 : -1) + by) % items.length));
}

function follow() {
  state = new URLSearchParams(location.hash.slice(1));
  filter.value = state.get("filter") ?? "";
  drawRows();
  drawCase();
  if (!state.has("case")) return;
  heading.scrollIntoView();
  heading.focus({ preventScroll: true });
}

const casesSection = () => html("section", {},
  html("h2", {}, "Cases"),
  note("The share of eager's peak that each lever saves, and the time that it adds. Choose a case to see it below. ",
    CASES.some((item) => item.published?.doubt) && "A figure of MODeL's with a question mark may not be comparable."),
  html("div", { class: "controls" }, filter, tally),
  html("div", { class: "card cases" }, scroller("Cases", html("table", {}, html("thead", {}, html("tr", {}, heads)), caseRows))));

const caseSection = () => html("section", { id: "chosen" },
  html("div", { class: "controls" }, heading, !SINGLE && html("nav", { "aria-label": "Other cases" },
    html("button", { onclick: () => filter.focus() }, "All cases"),
    html("button", { onclick: () => turn(-1) }, "Previous"),
    html("button", { onclick: () => turn(1) }, "Next"))),
  body);

const footer = () => html("footer", {}, html("h2", {}, "How to read the figures"),
  html("dl", {}, Object.entries(BASES).map(([basis, meaning]) => [html("dt", {}, tag(basis)), html("dd", {}, meaning)])),
  note("A peak counts the bytes of live tensors and kernel workspaces. A promise adds the arena's gaps, and is what a budget is ",
    "held against. Reordering's saving is of the peak, as MODeL's is; the other levers' are of the promise."));

refill(document.querySelector("main"), opening(), CASES.length > 1 && casesSection(), CASES.length > 0 && caseSection(), footer());
if (CASES.length) {
  addEventListener("hashchange", follow);
  follow();
}
