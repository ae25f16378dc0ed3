// The arena: address against time. A block is read by pointing, tapping, the arrow keys, or from a table.

// The arena's fields are stored one list each.
const rectanglesOf = (fields) => (fields[0] ?? []).map((_, at) => {
  const [x, width, y, height, kind, label, size] = fields.map((field) => field[at]);
  return { x, width, y, height, kind, label, size };
});
const outside = (value, start, length) => Math.max(0, start - value, value - start - length);
const distanceTo = (box, x, y) => Math.hypot(outside(x, box.x, box.width), outside(y, box.y, box.height));

// The nearest block above (1) or below (-1).
function neighbour(blocks, block, direction) {
  const middle = ({ y, height }) => y + height / 2;
  const beyond = blocks.filter((other) => direction * (middle(other) - middle(block)) > 0);
  return leastBy(beyond, (other) => distanceTo(other, block.x + block.width / 2, middle(block))) ?? block;
}

function arenaChart({ arena, time_s }, time) {
  const [blocks, sampled] = [arena.named, arena.sampled].map(rectanglesOf);
  const moment = (x) => (time_s ? time((x / DATA.scale) * time_s) : percent(x / DATA.scale, 0));
  const lifetime = ({ x, width }) => `${moment(x)} to ${moment(x + width)}`;
  const address = ({ y }) => bytes((y / DATA.scale) * arena.size_bytes, 3);
  const geometry = ({ x, y, width, height }) => ({ x, y, width, height });
  const rectangle = (box) =>
    svg("rect", { ...geometry(box), fill: kindColour(box.kind), class: box.size && box.height > 15 ? "block" : "thin" });
  const outline = svg("rect", { class: "picked" });
  const readout = html("p", { class: "reading", "aria-live": "polite" });
  let current;
  function show(box) {
    if (!box || box === current) return;
    current = box;
    fill(outline, geometry(box), []);
    refill(readout, box.size ? [html("b", {}, moduleName(arena.labels[box.label])), `: ${bytes(box.size)} of ${DATA.kinds[box.kind]}`]
      : [html("b", {}, "Smaller blocks"), `, mostly ${DATA.kinds[box.kind]}`],
    html("small", {}, `At about ${address(box)}, from ${lifetime(box)}`));
  }
  const drawn = chart(timeAxis(time_s, time), { ...byteAxis(arena.size_bytes), caption: "address" },
    stretched(DATA.scale, DATA.scale, 1, 1, [...sampled, ...blocks].map(rectangle), outline));
  const point = (event) => {
    const { x, y } = pointedAt(drawn, event);
    show(leastBy([...blocks, ...sampled], (box) => distanceTo(box, x * DATA.scale, y * DATA.scale)));
  };
  const step = (by) => () => show(blocks[clamp(blocks.indexOf(current) + by, 0, blocks.length - 1)]);
  const climb = (direction) => () => current && show(neighbour(blocks, current, direction));
  fill(drawn, {
    role: "group", "aria-label": "The arena. The arrow keys move from block to block",
    onclick: point, onpointermove: byMouse(point),
    onkeydown: onKeys({ ArrowLeft: step(-1), ArrowRight: step(1), ArrowUp: climb(1), ArrowDown: climb(-1),
      Home: step(-Infinity), End: step(Infinity) }),
  }, []);
  const largest = [...blocks].sort((a, b) => b.size - a.size);
  show(largest[0] ?? sampled[0]);
  const line = (box) => [moduleName(arena.labels[box.label]), DATA.kinds[box.kind], bytes(box.size), address(box), lifetime(box)];
  const list = html("details", {}, html("summary", {}, `List ${counted(blocks.length, "block")}, largest first`));
  list.addEventListener("toggle", () => list.append(table(["Module", "Kind", "Size", "Address", "Alive"], largest.map(line))), { once: true });
  const kinds = DATA.kinds.map((name, kind) => [...blocks, ...sampled].some((box) => box.kind === kind) && swatch(kindColour(kind), name));
  return [drawn, legend(kinds), readout, blocks.length > 0 && list];
}
