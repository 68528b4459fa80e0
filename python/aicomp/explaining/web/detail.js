// All that is known of one launch: its facts, its source lines, and its IR at each level.

const TOKENS = /(%[\w#.-]+)|("?\b[a-z]+\.[a-z_.]+\b"?)|(\b(?:tensor|memref|vector)<[^>,]*>?)/g;
const MOST_COLOURED = 60_000; // Characters. Colouring more would make choosing a kernel slow.
let level = "Source";

function code(text, stage) {
  const [head, pieces] = [text.slice(0, MOST_COLOURED), []];
  let end = 0;
  for (const match of head.matchAll(TOKENS)) {
    const kind = match[1] ? "value" : match[2] ? "name" : "type";
    pieces.push(head.slice(end, match.index), html("span", { class: kind }, match[0]));
    end = match.index + match[0].length;
  }
  return html("pre", { class: stage }, pieces, text.slice(end));
}

function sourceLines(kernel) {
  if (!kernel.sources.length) return note("The compiler made this kernel itself, as it does to change a layout.");
  const files = Map.groupBy(kernel.sources, (source) => source.slice(0, source.lastIndexOf(":")));
  return [...files].flatMap(([file, sources]) => {
    const own = new Set(sources.map((source) => source.slice(file.length + 1)));
    const lines = Object.entries(Object.assign({}, ...sources.map((source) => report.sources[source])));
    const listing = lines.map(([number, text], row) => [
      row && number - lines[row - 1][0] > 1 ? html("span", { class: "muted" }, "    ⋮\n") : null,
      html("span", own.has(number) ? { class: "own" } : {}, html("span", { class: "muted" }, number.padStart(5)), `  ${text}\n`),
    ]);
    return [html("p", { class: "file" }, `${file}:${[...own].join(", ")}`), html("pre", {}, listing)];
  });
}

function facts(kernel) {
  const links = (others) => others.map((other) => html("button", standsFor(other, "link"), `${other.number + 1}. ${other.name}`));
  const rate = (amount, unit) => (kernel.seconds ? ` at ${digits(amount / kernel.seconds / 1e9)} ${unit}` : "");
  const floor = roof && kernel.seconds ? floorOf(kernel) : null;
  const rows = {
    Computes: kernel.summary,
    Time: floor && `${duration(kernel.seconds)}, ${percent(floor.seconds / kernel.seconds)} of the ${floor.side} roof`,
    Work: `${flops(kernel.flops)}${rate(kernel.flops, "GFLOP/s")}; ${size(kernel.bytes)}${rate(kernel.bytes, "GB/s")}`,
    Writes: kernel.results,
    Tiles: kernel.schedule,
    "Ends because": kernel.boundary,
    "Reads from": links(kernel.inputs.map((input) => kernels[input])),
    "Read by": links(kernels.filter((other) => other.inputs.includes(kernel.number))),
  };
  const known = Object.entries(rows).filter(([, value]) => value?.length);
  return html("dl", {}, known.map(([name, value]) => [html("dt", {}, name), html("dd", {}, value)]));
}

function showDetail(kernel) {
  const step = (change, sign, name) =>
    html("button", { "aria-label": name, title: name, click: () => select(kernel.number + change, true),
      disabled: kernels[kernel.number + change] ? null : "" }, sign);
  const top = html(
    "div",
    { class: `top ${kernel.kind}` },
    html("h2", {}, html("span", { class: "swatch" }), kernel.name),
    html("span", { class: "muted" }, `launch ${kernel.number + 1} of ${kernels.length}`),
    step(-1, "←", "Previous launch (left arrow)"),
    step(1, "→", "Next launch (right arrow)"),
  );
  const [bar, panel] = [html("nav", { role: "tablist", "aria-label": "Levels" }), html("div", { role: "tabpanel", tabindex: 0 })];
  document.getElementById("detail").replaceChildren(html("header", {}, top, facts(kernel)), bar, panel);
  const texts = { graph: kernel.ops.map((op) => ops[op].text).join("\n"), ...report.functions[kernel.function] };
  const levels = Object.entries(texts).filter(([, text]) => text).map(([name, text]) => [name, () => code(text, name)]);
  tabs(bar, panel, { Source: () => sourceLines(kernel), ...Object.fromEntries(levels) }, level, (name) => (level = name));
}
