// The graph before and after fusion, side by side. Ops go down the page, and each kernel spans those that it computes.

const [ROW, LANE, MOST_LANES, LETTER] = [18, 10, 12, 6.7];

// The kernel that each op is drawn in: the first that computes it, or that needs it. Inputs come before them all.
function homes() {
  const home = ops.map(() => Infinity);
  for (const kernel of kernels) for (const op of kernel.ops) home[op] = Math.min(home[op], kernel.number);
  for (let op = ops.length - 1; op >= 0; op--) {
    for (const input of ops[op].inputs) home[input] = Math.min(home[input], home[op]);
  }
  ops.forEach(({ inputs, label }, op) => {
    if (label === "input") home[op] -= 0.5;
    else if (home[op] === Infinity) home[op] = Math.max(0, ...inputs.map((input) => Math.ceil(home[input])));
  });
  return home;
}

// Gives each node a lane for as long as its result is needed, and draws the edges. `nodes` go down the page.
function route(nodes, left) {
  const lastUse = new Map(nodes.flatMap((node) => node.inputs.map((input) => [input, node])));
  const lanes = [];
  let path = "";
  for (const node of nodes) {
    for (const input of node.inputs) if (lastUse.get(input) === node) lanes[input.lane] = false;
    node.lane = [...lanes, false].indexOf(false);
    lanes[node.lane] = lastUse.has(node);
    node.x = left + Math.min(node.lane, MOST_LANES) * LANE;
    for (const { x, y } of node.inputs) path += `M${x} ${y}V${node.y - ROW * 0.8}Q${x} ${node.y} ${node.x} ${node.y}`;
  }
  return { edges: svg("path", { class: "edge", d: path }), right: most(nodes, (node) => node.x) + 14 };
}

function fusionGraph(width) {
  if (!ops.length) return note("A saved model holds no graph.");
  const home = homes();
  const members = Map.groupBy([...ops.keys()].filter((op) => !ops[op].is_steady && home[op] < Infinity), (op) => home[op]);
  const [before, after] = [new Map(), []];
  let y = 8;
  for (const kernel of kernels) {
    for (const place of [kernel.number - 0.5, kernel.number]) {
      const top = y;
      for (const op of members.get(place) ?? []) {
        const inputs = ops[op].inputs.map((input) => before.get(input)).filter(Boolean);
        before.set(op, { op: ops[op], inputs, y: (y += ROW) - ROW / 2, kernel: place === kernel.number ? kernel : null });
      }
      if (place !== kernel.number) continue;
      y = Math.max(y, top + 2 * ROW);
      after.push({ kernel, top, bottom: y, y: top + ROW / 2, inputs: kernel.inputs.map((input) => after[input]) });
      y += 4;
    }
  }

  width = Math.max(width, 640) - 16; // Room for a scroll bar.
  const middle = width * 0.5;
  const [left, right] = [route([...before.values()], 20), route(after, middle + 14)];
  const text = (x, y, end, strong, faint) => {
    const room = Math.floor((end - x) / LETTER);
    const rest = svg("tspan", { class: "muted", dx: strong ? 6 : 0 }, shortened(faint, Math.max(room - strong.length - 1, 1)));
    return svg("text", { x, y: y + 4 }, shortened(strong, room), rest);
  };
  const rows = Map.groupBy(before.values(), (node) => node.kernel);
  const drawn = (node) => [
    svg("circle", { class: "dot", cx: node.x, cy: node.y, r: 3 }),
    text(left.right, node.y, middle, node.op.label, node.op.type),
  ];
  const picture = svg(
    "svg",
    { width, height: y + 8, role: "img", "aria-label": "The graph before and after fusion" },
    left.edges,
    right.edges,
    (rows.get(null) ?? []).map(drawn),
    after.map(({ kernel, top, bottom, x, y }) =>
      svg(
        "g",
        standsFor(kernel),
        svg("rect", { class: "band", x: 8, y: top, width: width - 8, height: bottom - top, rx: 4 }),
        rows.get(kernel)?.map(drawn) ?? text(left.right, y, middle, "", kernel.ops.length ? "continued" : "added by aicomp"),
        svg("circle", { class: "dot", cx: x, cy: y, r: 5 }),
        text(right.right, y, width, `${kernel.number + 1}. ${kernel.name}`, duration(kernel.seconds)),
        text(right.right, y + ROW - 2, width, "", kernel.shapes),
      ),
    ),
  );
  const headings = html(
    "div",
    { class: "headings" },
    html("span", { style: `width: ${middle}px` }, `Before fusion: ${counted(opCount(), "op")}`),
    html("span", {}, `After: ${counted(kernels.length, "kernel")}`),
  );
  return [headings, picture, note("Weights, constants and the ops on them alone are left out.")];
}

const opCount = () => ops.filter((op) => !op.is_steady && op.label !== "input").length;
