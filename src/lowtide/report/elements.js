// Elements and numbers. Strings only ever become text nodes and attribute values, so no name is read as markup.
"use strict";

const DATA = JSON.parse(document.getElementById("data").textContent);

const kept = (children) => children.flat(Infinity).filter((child) => child || child === 0);
function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value != null) node.setAttribute(name, value);
  }
  node.append(...kept(children));
  return node;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const refill = (node, ...children) => node.replaceChildren(...kept(children));

const GIB = 2 ** 30;
const UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
const powerOf = (size) => Math.min(UNITS.length - 1, Math.floor(Math.log2(Math.max(size, 1)) / 10));
const orDash = (format) => (value, ...rest) => (Number.isFinite(value) ? format(value, ...rest) : "–");
const digits = (value, most = 3) => {
  const notation = value >= 1e9 || (value > 0 && value < 1e-4) ? "scientific" : "standard";
  return value.toLocaleString("en", { maximumSignificantDigits: most, notation });
};
const bytes = orDash((size, most = 4) => `${digits(size / 1024 ** powerOf(size), most)}\u00a0${UNITS[powerOf(size)]}`);
const percent = orDash((share, places = 1) => {
  const rounded = Number((100 * share).toFixed(places)) || 0;
  return `${rounded.toLocaleString("en", { minimumFractionDigits: places })}%`.replace("-", "−");
});
const added = orDash((share) => `+${percent(share, share < 0.995 ? 1 : 0)}`);
const seconds = orDash((time) => {
  const [unit, name] = time >= 1 || !time ? [1, "s"] : time >= 1e-3 ? [1e-3, "ms"] : [1e-6, "µs"];
  return `${digits(time / unit)}\u00a0${name}`;
});
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const sum = (values) => values.reduce((total, value) => total + value, 0);
const distinct = (values) => [...new Set(values.filter(Boolean))];
const listing = (words) => (words.length > 1 ? `${words.slice(0, -1).join(", ")} and ${words.at(-1)}` : words[0]);
const leastBy = (items, cost) => items.reduce((best, item) => (cost(item) < cost(best) ? item : best), items[0]);
const clamp = (value, least, most) => Math.max(least, Math.min(most, value));

// A key handler from {key: action}. Keys with a modifier stay the browser's.
const onKeys = (actions) => (event) => {
  if (!Object.hasOwn(actions, event.key) || event.altKey || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  actions[event.key]();
};

// The reverse of `pack` in encoding.py.
function unpack(text) {
  const deflated = new Blob([Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0))]);
  return new Response(deflated.stream().pipeThrough(new DecompressionStream("deflate"))).json();
}

const BASES = {
  measured: "Read from a real run.",
  simulated: "Worked out from tensor sizes and from each operator's cost, as measured or as given by a graph file.",
  "partly estimated": "Simulated, but some operators or the transfers were not measured.",
  estimated: "Simulated with no kernel run: times come from a roofline model, and workspaces count as zero.",
  "estimated (busy machine)": "Other work had the cores, so some times were worked out from runs on one thread.",
  published: "Taken from MODeL's paper, and not reproduced here.",
};
const tag = (basis) => html("span", { class: `tag ${basis.split(" ")[0]}`, title: BASES[basis] }, basis);
const note = (...text) => html("p", { class: "note" }, text);
const card = (title, basis, ...content) =>
  html("figure", { class: "card" }, html("figcaption", {}, html("h3", {}, title), basis && tag(basis)), content);
const wide = (node) => (node && node.classList.add("wide"), node);
const grid = (...cards) => html("div", { class: "grid" }, cards);
const kindColour = (kind) => `var(--kind${kind})`;
const swatch = (colour, ...text) => html("span", {}, html("i", { style: `background:${colour}` }), text);
const legend = (...swatches) => html("div", { class: "legend" }, swatches);
const scroller = (label, content) =>
  html("div", { class: "scroll", tabindex: 0, role: "group", "aria-label": label }, content);
const notice = (...text) => html("p", { class: "notice", role: "alert" }, text);
const tableRow = ([first, ...values], heads = []) => html("tr", {}, html("th", { scope: "row" }, first),
  values.map((value, at) => html("td", { "data-head": heads[at + 1] }, value)));

// On a phone, a table of over four columns is stacked: each row becomes a block, and each cell shows its heading.
const table = (heads, rows) =>
  scroller(heads.join(", "), html("table", { class: heads.length > 4 ? "stacked" : null },
    html("thead", {}, html("tr", {}, heads.map((head) => html("th", { scope: "col" }, head)))),
    html("tbody", {}, rows.map((row) => tableRow(row, heads)))));
const moduleName = (name) => name.split(/(?<=\.)/).map((part) => [part, html("wbr", {})]);

// Each part is (share of the full width, colour, tooltip).
const bar = (...parts) => html("span", { class: "bar" }, parts.map(([share, colour, title]) =>
  share > 0 && html("span", { style: `width:${100 * share}%;background:${colour}`, title })));
const bars = (rows) => html("div", { class: "bars" }, rows.map(([name, drawn, figure]) =>
  [html("span", { class: "name" }, name), drawn, html("span", { class: "number" }, figure)]));
