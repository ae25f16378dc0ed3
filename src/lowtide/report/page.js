// Puts the page together, and keeps it in step with its address.

const heading = html("h2", { tabindex: -1 });
const body = html("div", {});
let drawings = 0;

async function drawCase() {
  const [item, drawing] = [chosenCase(), ++drawings];
  body.setAttribute("aria-busy", true);
  const details = "DecompressionStream" in window && (await unpack(item.details));
  if (drawing !== drawings) return;
  heading.textContent = SINGLE ? "The step in detail" : titleOf(item);
  if (details) drawCaseInto(body, item, details);
  else refill(body, notice("This browser cannot unpack the charts, as it has no DecompressionStream. Use a newer one."));
  if (state.get("case") && !linkedCase()) {
    body.prepend(notice(`This report has no case “${state.get("case")}”. Shown instead: ${titleOf(item)}.`));
  }
  body.setAttribute("aria-busy", false);
}

function turn(by) {
  const items = listed();
  if (items.length) go({ case: idOf(items.at((Math.max(items.indexOf(chosenCase()), by < 0 ? 0 : -1) + by) % items.length)) });
}

const neighbours = html("nav", { "aria-label": "Other cases" },
  html("button", { onclick: () => filter.focus() }, "All cases"),
  html("button", { onclick: () => turn(-1) }, "Previous"),
  html("button", { onclick: () => turn(1) }, "Next"));

async function follow() {
  filter.value = state.get("filter") ?? "";
  drawRows();
  await drawCase();
  if (!state.has("case") && !state.has("plan")) return;
  heading.scrollIntoView();
  if (!neighbours.contains(document.activeElement)) heading.focus({ preventScroll: true });
}

const caseSection = () => html("section", { id: "chosen" },
  html("div", { class: "controls" }, heading, !SINGLE && neighbours), body);

const footer = () => html("footer", {}, html("h2", {}, "How to read the figures"),
  html("dl", {}, Object.entries(BASES).map(([basis, meaning]) => [html("dt", {}, tag(basis)), html("dd", {}, meaning)])),
  note("Live bytes are the tensors and kernel workspaces that exist at one moment. The arena is the one buffer in which a plan ",
    "places them. A plan's peak is its most live bytes plus the arena's gaps, and is what a budget is held against. ",
    "Eager's peak counts live bytes alone."));

refill(document.querySelector("main"), opening(), CASES.length > 1 && casesSection(), CASES.length > 0 && caseSection(), footer());
if (CASES.length) {
  addEventListener("statechange", follow);
  follow();
}
