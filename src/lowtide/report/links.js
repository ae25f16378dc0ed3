// The page's state is its address: `case`, `plan`, `filter` and `sort`. A link changes what it names and keeps the rest,
// except that a plan belongs to its case.

const addressed = () => new URLSearchParams(location.hash.slice(1));
let state = addressed();
const LINKS = new WeakMap();

function changed(changes) {
  const next = new URLSearchParams(state);
  if ("case" in changes) next.delete("plan");
  for (const [name, value] of Object.entries(changes)) {
    if (value) next.set(name, value);
    else next.delete(name);
  }
  return next;
}

// Each `href` is kept current, so that a link can also be copied or opened in another tab.
function refreshLinks() {
  for (const link of document.links) link.setAttribute("href", `#${changed(LINKS.get(link))}`);
}

function remember(changes, how = "replaceState") {
  state = changed(changes);
  refreshLinks();
  try {
    history[how](null, "", `#${state}`);
  } catch {
    // A sandboxed frame has no history; the page works without it.
  }
}

function go(changes) {
  remember(changes, "pushState");
  dispatchEvent(new Event("statechange"));
}

const goOnClick = (changes) => (event) => {
  if (event.ctrlKey || event.metaKey || event.shiftKey || event.defaultPrevented) return;
  event.preventDefault();
  go(changes);
};

function link(changes, ...text) {
  const node = html("a", { href: `#${changed(changes)}`, onclick: goOnClick(changes) }, text);
  LINKS.set(node, changes);
  return node;
}
const linkTo = (item, ...text) => link({ case: idOf(item) }, text);
const linkToPlan = ({ item, plan }, ...text) => link({ case: idOf(item), plan: plan.key }, text);

addEventListener("hashchange", () => {
  state = addressed();
  refreshLinks();
  dispatchEvent(new Event("statechange"));
});
