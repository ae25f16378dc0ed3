// The picked plan beside eager: memory over the step, modules, the arena and bounds.

const PROBLEMS = { order: "Order (live bytes)", address: "Addresses", ...DATA.levers };
const methodOf = ({ method }) => (method === "eager" ? "eager's order" : method.replace(/^ilp:/, "ILP solver "));

function workOf({ uses }) {
  return listing(kept([
    uses.reordered > 0 && "a new order",
    uses.tiled > 0 && `${counted(uses.tiled, "operator")} in tiles`,
    uses.fused > 0 && counted(uses.fused, "fused kernel"),
    uses.recomputed > 0 && counted(uses.recomputed, "recomputation"),
    uses.spills > 0 && `${counted(uses.spills, "spill")} of ${bytes(uses.spilled_bytes)} in all`,
    uses.home_bytes > 0 && `${bytes(uses.home_bytes)} of state at home between steps`,
  ])) ?? "eager's order, and each tensor freed at its last use";
}

function summaryOf(item, plan) {
  const run = item.runs[plan.key];
  return html("div", { class: "summary" },
    html("h3", {}, `${nameOf(plan)}: ${bytes(plan.size_bytes)}`),
    html("p", {}, kept([
      `${change(savedBy(item, plan))} memory than eager for ${price(plan.overhead)}, with ${workOf(plan)}.`,
      plan.missed && "It misses its target, and has the lowest peak that the search found.",
      plan.cut_short && CUT_SHORT,
      plan.uses.inexact > 0 && INEXACT,
      run?.status === "SUCCESS" && "It was run beside eager and gave the same bits.",
      run?.status === "FAIL" && `Its run beside eager failed${run.reason ? `: ${run.reason}` : "."}`,
    ]).join(" "), " ", tag(basisOfPlan(item, plan))));
}

function memoryCards(item, eager, planned) {
  const time = timeOf(item);
  const x = timeAxis(Math.max(eager.time_s, planned.time_s), time);
  const y = byteAxis(1.1 * Math.max(eager.size_bytes, planned.size_bytes));
  const strip = ({ activities }) => !item.abstract && legend(html("span", {}, "Under the axis:"), Object.entries(ACTIVITIES)
    .map(([letter, name]) => activities.some(([each]) => each === letter) && swatch(`var(--${name})`, name)));
  const levels = [["eager's peak", eager.size_bytes], ["this plan's peak", planned.size_bytes]];
  return [eager, planned].map((each, at) => card(`${each.name}: ${bytes(each.size_bytes)}`, each.basis,
    note(`Memory over the step, which takes ${time(each.time_s)}.`,
      each.faults_s > 0 && ` Of that, ${time(each.faults_s)} goes to faulting released pages back in.`),
    memoryChart(each, x, y, time, levels.slice(0, at + 1)), strip(each)));
}

function ownersCards(item, ...pictures) {
  const gapsOf = (each) => each.size_bytes - each.live_bytes;
  const most = Math.max(1, ...pictures.map(gapsOf), ...pictures.flatMap(({ owners }) => owners.map(([, sizes]) => sum(sizes))));
  const line = ([name, sizes]) => [
    moduleName(name),
    bar(...sizes.map((size, kind) => [size / most, kindColour(kind), `${DATA.kinds[kind]}: ${bytes(size)}`])),
    bytes(sum(sizes)),
  ];
  const gaps = (size) => (size > 0 ? [[`(${GAPS})`, bar([size / most, "var(--bound)"]), bytes(size)]] : []);
  return pictures.map((each) => card(`${each.name}: the peak by ${item.abstract ? "node" : "module"}`, each.basis,
    note(`The tensors take most memory ${each.peak_in}.`), bars([...each.owners.map(line), ...gaps(gapsOf(each))]),
    legend(DATA.kinds.map((name, kind) => each.at_peak[kind] > 0 && swatch(kindColour(kind), name)))));
}

function arenaCard(item, planned) {
  const { arena } = planned;
  const onCuda = item.row.device?.startsWith("cuda") && " On CUDA, the step runs in PyTorch's allocator and not in an arena.";
  if (!arena) return !item.abstract && wide(note("This plan places no tensor in an arena, so its peak counts live bytes alone.", onCuda));
  return card(`${planned.name}: the arena`, planned.basis,
    note(`One buffer holds ${counted(arena.blocks, "block")}, in ${bytes(arena.size_bytes)} of the plan's ${bytes(planned.size_bytes)}.`,
      arena.sampled.length > 0 && " The smaller blocks are sampled.", onCuda, " Point at a block, tap it, or use the arrow keys."),
    arenaChart(planned, timeOf(item)));
}

// Only bounds that hold for this plan are drawn. An order's holds while each operator runs once and nothing leaves the
// device, and the case's own is for the graph without tiles. State can be spilled.
function boundsCard(item, plan, planned, solves) {
  const { row } = item;
  const runsEachOnce = !plan.uses.recomputed && !spills(plan);
  const onlyReorders = runsEachOnce && !plan.uses.tiled && !plan.uses.fused;
  const orderBound = row["node_ordering.bound"] * GIB;
  const holds = (solve) => solve.bound != null && (solve.problem !== "order" || runsEachOnce);
  const levels = [
    { name: "Eager", size: item.eager_bytes, colour: "theirs" },
    { name: "This plan", size: planned.size_bytes, colour: "order" },
    { name: "of which live bytes", size: planned.live_bytes < planned.size_bytes && planned.live_bytes, colour: "order" },
    { name: "Bound for reordering alone", size: onlyReorders && orderBound, colour: "bound" },
    { name: "State and inputs", size: !spills(plan) && row.resident_mem_usage * GIB, colour: "bound" },
  ].filter(({ size }) => size > 0);
  const most = Math.max(...levels.map(({ size }) => size));
  const problemOf = (solve) => PROBLEMS[solve.problem] ?? solve.problem;
  const line = (solve) => {
    const amount = solve.problem in DATA.levers ? timeOf(item) : bytes;
    return [problemOf(solve), ...(holds(solve) ? [amount(solve.bound), gapOf(solve)] : ["–", "–"]), methodOf(solve)];
  };
  return card(`${planned.name}: bounds and gaps`, planned.basis,
    bars(levels.map(({ name, size, colour }) => [name, bar([size / most, `var(--${colour})`]), bytes(size)])),
    solves.length > 0 && [
      table(["Solved", "Bound", "Gap", "By"], solves.map(line)),
      note("A gap is the share of the memory, or of the added time, that is not proven necessary. ",
        solves.filter(holds).map((solve) => `The bound for “${problemOf(solve)}” holds for ${solve.bound_for}. `)),
    ],
    !onlyReorders && orderBound > 0 && note(`Reordering alone cannot go below ${bytes(orderBound)}. This plan does more, so it may.`));
}

function planCards(item, plan, { pictures, solves }) {
  const eager = { ...pictures[0], name: "Eager", size_bytes: item.eager_bytes, basis: basisOf([item]) };
  const planned = { ...pictures[plan.picture], name: nameOf(plan), size_bytes: plan.size_bytes, basis: basisOfPlan(item, plan) };
  const bounds = boundsCard(item, plan, planned, solves[plan.key]);
  return [summaryOf(item, plan), grid(memoryCards(item, eager, planned), ownersCards(item, eager, planned),
    arenaCard(item, planned), planned.arena ? bounds : wide(bounds))];
}
