// What the page says about a case, and about many: the arithmetic that its sections share.

const CASES = DATA.cases;
const PLANNED = CASES.filter((item) => item.pictures.length);
const LEVERS = Object.keys(DATA.levers).filter((lever) => CASES.some((item) => pointsOf(item, lever).length));
const WAYS = { order: "Reordering", ...Object.fromEntries(LEVERS.map((lever) => [lever, DATA.levers[lever]])) };

function pointsOf(item, lever) {
  return item.tradeoffs.filter((point) => point.lever === lever);
}
const ranksOf = ({ row }) => (row.ranks > 1 ? `${row.ranks} ranks` : null);
const titleOf = (item) =>
  kept([item.row.model, item.row.mode, item.row.batch_size > 0 && `batch ${item.row.batch_size}`, ranksOf(item)]).join(", ");
const idOf = (item) => kept([item.row.model, item.row.mode, item.row.batch_size || null, ranksOf(item)]).join(" ");
const eagerBytes = (item) => item.pictures[0]?.peak_bytes;
const orderedOf = (item) => item.pictures.find(({ title }) => title === WAYS.order) ?? item.pictures[1];
const savedOf = (item, size) => (eagerBytes(item) ? 1 - size / eagerBytes(item) : 0);
const timeOf = (item) => (item.abstract ? orDash((time) => digits(time)) : seconds);

// What one way gives a case. Reordering counts live bytes, as MODeL does; the others count the arena's gaps too.
function outcome(item, way) {
  if (!item.pictures.length) return null;
  const point = way === "order" ? { arena_peak_bytes: orderedOf(item).peak_bytes, overhead: 0 }
    : pointsOf(item, way).find((each) => each.headline);
  return point && { size: point.arena_peak_bytes, saved: savedOf(item, point.arena_peak_bytes), overhead: point.overhead };
}

// The median saving, and the median time added by the cases that save that much: those that save little add little.
function typical(items, way) {
  const found = kept(items.map((item) => outcome(item, way)));
  const saved = found.map((each) => each.saved);
  const middle = median(saved);
  const overhead = median(found.filter((each) => each.saved >= middle).map((each) => each.overhead));
  const dearest = Math.max(...found.map((each) => each.overhead));
  return found.length ? { saved: middle, overhead, dearest, least: Math.min(...saved), most: Math.max(...saved) } : null;
}

// The weakest basis among these cases. A figure that involves spills also rests on the transfer rates.
function basisOf(items, spills = false) {
  const bases = distinct(items.map(({ row, abstract, transfers }) => {
    const costs = abstract ? "measured" : row.basis?.replace(/^simulated from | costs$/g, "");
    return costs !== "measured" ? costs : spills && !transfers.measured ? "partly estimated" : "simulated";
  }));
  return bases.length > 1 ? "partly estimated" : (bases[0] ?? "estimated");
}
const spillsIn = (way) => way === "spill" || way === "joint";
const transfersOf = ({ transfers, abstract }) =>
  `Spills move at ${transfers.measured ? "a measured" : "an assumed"} ${digits(transfers.spill_bytes_per_s / 1e9)} GB/s` +
  (abstract ? ", with the file's times taken as seconds: in any other unit, their cost here means nothing."
    : `, ${transfers.overlap ? "beside the operators" : "while the operators wait"}.`);
const gapOf = (solve) => (solve?.gap === 1 ? "no bound" : percent(solve?.gap, solve?.gap < 0.1 ? 2 : 0));

const linkTo = (item, ...text) => html("a", { href: `#${new URLSearchParams({ case: idOf(item) })}` }, text);
