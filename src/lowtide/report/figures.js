// What the page says about a plan, a case and many cases: the arithmetic and the words that its sections share.
// A plan has one size, `size_bytes`, and every saving is worked out from it.

const CASES = DATA.cases;
const SINGLE = CASES.length === 1;
const PLANNED = CASES.filter((item) => item.plans.length);
const plansOf = (item, way) => item.plans.filter((plan) => plan.way === way);
const LEVERS = Object.keys(DATA.levers).filter((lever) => CASES.some((item) => plansOf(item, lever).length));
const WAYS = { order: "Reordering", ...Object.fromEntries(LEVERS.map((lever) => [lever, DATA.levers[lever]])) };

const ranksOf = ({ row }) => (row.ranks > 1 ? `${row.ranks} ranks` : null);
const titleOf = (item) =>
  kept([item.row.model, item.row.mode, item.row.batch_size > 0 && `batch ${item.row.batch_size}`, ranksOf(item)]).join(", ");
const idOf = (item) => kept([item.row.model, item.row.mode, item.row.batch_size || null, ranksOf(item)]).join(" ");
const headlineOf = (item, way) => plansOf(item, way).find((plan) => plan.headline);
const askedOf = (item) => item.plans.find((plan) => plan.asked);
const savedBy = (item, plan) => (item.eager_bytes ? 1 - plan.size_bytes / item.eager_bytes : 0);
const timeOf = (item) => (item.abstract ? orDash((time) => digits(time)) : seconds);

const wayOf = (plan) => (plan.asked ? "Your plan" : WAYS[plan.way]);
const nameOf = (plan) => (plan.target == null ? wayOf(plan) : `${wayOf(plan)}, target ${digits(100 * plan.target)}%`);
const sizeAndTime = (plan) => `${bytes(plan.size_bytes)}, ${added(plan.overhead)} time`;
const rounded = (share) => percent(share, share < 0.0995 ? 1 : 0);
const change = (saved) => `${rounded(Math.abs(saved))} ${saved < -0.0005 ? "more" : "less"}`;
const price = (overhead) => `${overhead < 1e-9 ? "no" : overhead < 0.001 ? "under 0.1%" : rounded(overhead)} more time`;

// What a plan does, which can be less than its lever allows. A new order is credited only where it saves memory.
const CREDITS = { reordered: "reordering", tiled: "tiles", fused: "fused kernels", recomputed: "recomputing", spills: "spilling" };
function creditOf(item, plan) {
  const saves = (each) => savedBy(item, each) > 0.0005;
  const used = Object.keys(CREDITS).filter((name) => plan.uses[name] && (name !== "reordered" || saves(headlineOf(item, "order"))));
  if (!saves(plan)) return "which saves nothing";
  return `by ${listing(used.map((name) => CREDITS[name])) ?? "freeing each tensor at its last use"}`;
}

// A lever is credited with what its plan adds to reordering: a share of the reordered peak, and the time beyond that plan's.
// A plan that does not use its lever owes it nothing, however small it is.
const LEVER_USES = { remat: ["recomputed"], spill: ["spills"], joint: ["recomputed", "spills"], tiles: ["tiled"], offload: ["home_bytes"] };
const UNUSED = { remat: "recomputes nothing", spill: "spills nothing", joint: "recomputes and spills nothing", tiles: "uses no tiles",
  offload: "keeps all state in memory" };
const isUnused = (plan) => plan.way in LEVER_USES && !LEVER_USES[plan.way].some((name) => plan.uses[name]);
const belowReordered = (item, plan) => 1 - (plan.size_bytes || 1) / (headlineOf(item, "order").size_bytes || 1);
const totalOf = (item, plan) => ({ saved: savedBy(item, plan), overhead: plan.overhead });
function gainOf(item, plan) {
  if (plan.way === "order") return totalOf(item, plan);
  if (isUnused(plan)) return { saved: 0, overhead: 0 };
  return { saved: belowReordered(item, plan), overhead: Math.max(0, plan.overhead - headlineOf(item, "order").overhead) };
}
const GAINS = "Reordering's saving is a share of eager's peak. Each other lever shows only what it adds: the share of the " +
  "reordered peak that it saves, and the further time that this takes.";

const CUT_SHORT = "The search did all the work that its timeout allows, so a longer timeout may give a better plan.";
const cutShort = (plan) => plan.cut_short && html("span", { class: "tag short", title: CUT_SHORT }, "cut short");
const INEXACT = "Its tiles or fused kernels round differently, so its results are not eager's bit for bit.";

// One real case stands for many, so that a saving is always shown with the time that it costs: the middle one by saving,
// or the lesser of two. `figuresOf` is `gainOf` or `totalOf`.
function typical(items, way, figuresOf = gainOf) {
  const found = items.filter((item) => headlineOf(item, way)).map((item) => {
    const plan = headlineOf(item, way);
    return { item, plan, ...figuresOf(item, plan) };
  }).sort((a, b) => a.saved - b.saved || b.overhead - a.overhead);
  return found.length ? { ...found[(found.length - 1) >> 1], all: found } : null;
}

const TRAINING = PLANNED.filter((item) => item.row.mode === "train");
const LEADING = TRAINING.length ? TRAINING : PLANNED;
const LEADING_WAY = ["remat", "tiles", "joint", "spill", "offload"].find((way) => typical(LEADING, way)?.saved > 0.005) ?? "order";

// The case and the plan that the headline speaks of. The page opens with them.
const FEATURED = SINGLE && askedOf(CASES[0]) ? { item: CASES[0], plan: askedOf(CASES[0]) } : typical(LEADING, LEADING_WAY, totalOf);

// What the figures of these cases rest on, with those of the plans that `shown` accepts. A plan in tiles has costs of its
// own, and one that spills also rests on the transfer rates.
function basisOf(items, shown = () => false) {
  const bases = distinct(items.flatMap(({ row, abstract, transfers, plans }) => {
    const costs = abstract ? ["measured"] : [row.basis?.replace(/^simulated from | costs$/g, ""), ...plans.filter(shown).map((plan) => plan.costs)];
    const assumed = plans.filter(shown).some(spills) && !transfers.measured;
    return costs.map((basis) => (basis !== "measured" ? basis : assumed ? "partly estimated" : "simulated"));
  }));
  if (bases.length === 1) return bases[0];
  return bases.every((basis) => basis.startsWith("estimated")) ? "estimated" : "partly estimated";
}
const basisOfPlan = (item, plan) => basisOf([item], (each) => each === plan);
const anyPlan = () => true;
const isHeadline = (plan) => plan.headline;
const spills = (plan) => plan.uses.spills > 0;
const transfersOf = ({ transfers, abstract }) =>
  `Spills move at ${transfers.measured ? "a measured" : "an assumed"} ${digits(transfers.spill_bytes_per_s / 1e9)} GB/s` +
  (abstract ? ", with the file's times taken as seconds: in any other unit, their cost here means nothing."
    : `, ${transfers.overlap ? "beside the operators" : "while the operators wait"}.`);
const gapOf = (solve) => (solve?.gap === 1 ? "no bound" : percent(solve?.gap, solve?.gap < 0.1 ? 2 : 0));
