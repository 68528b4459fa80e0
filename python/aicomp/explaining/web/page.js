// The totals, the tables, and the selection that all views share.

const byId = (id) => document.getElementById(id);
let [chosen, view, filter, order] = [null, "Kernels", "", totalSeconds ? "Time" : "Kernel"];

function highlight(scroll) {
  for (const node of document.querySelectorAll("[data-kernel]")) {
    const kernel = kernels[node.dataset.kernel];
    node.classList.toggle("chosen", kernel === chosen);
    node.classList.toggle("alike", kernel.group === chosen.group);
  }
  if (scroll) byId("view").querySelector("g.chosen, tr.alike")?.scrollIntoView({ block: "center" });
}

function select(number, scroll) {
  if (!kernels[number]) return;
  showDetail((chosen = kernels[number]));
  highlight(scroll);
}

function kernelTable() {
  const time = (group) => sum(group, (kernel) => kernel.seconds ?? 0);
  const efficiency = (group) => (roof && time(group) ? (floorOf(group[0]).seconds * group.length) / time(group) : 0);
  const orders = {
    Kernel: (group) => group[0].number,
    Launches: (group) => -group.length,
    Each: (group) => -time(group) / group.length,
    Time: (group) => -time(group),
    "Of roof": efficiency,
  };
  const longest = most([...groups.values()], time);
  const table = html("table");
  const cell = (...content) => html("td", { class: "number" }, content);
  const row = (group) =>
    html(
      "tr",
      { ...standsFor(group[0]), tabindex: 0 },
      html("td", {}, html("span", { class: "swatch" }), shortened(group[0].summary, 90),
        html("small", {}, shortened(`${group[0].name} ${group[0].shapes}`, 90))),
      cell(String(group.length)),
      cell(duration(time(group) / group.length)),
      cell(totalSeconds ? percent(time(group) / totalSeconds) : "–",
        html("div", { class: "bar", style: `width: ${(56 * time(group)) / longest || 0}px` })),
      cell(efficiency(group) ? percent(efficiency(group)) : "–"),
    );
  function draw() {
    const words = (kernel) => [kernel.name, kernel.results, kernel.operations, kernel.sources].join(" ").toLowerCase();
    const shown = [...groups.values()].filter((group) => group.some((kernel) => words(kernel).includes(filter.toLowerCase())));
    shown.sort((first, second) => orders[order](first) - orders[order](second));
    const heading = (name, column) =>
      html("th", { class: column ? "number" : "", "aria-sort": name === order ? "other" : null },
        html("button", { click: () => ((order = name), draw(), highlight()) }, name, name === order ? " ▾" : ""));
    const none = html("tr", {}, html("td", { colspan: 5, class: "muted" }, "No kernel matches."));
    table.replaceChildren(html("tr", {}, Object.keys(orders).map(heading)), ...(shown.length ? shown.map(row) : [none]));
  }
  draw();
  const placeholder = "Filter by operator, shape or file:line";
  const input = (event) => ((filter = event.target.value), draw(), highlight());
  return [html("input", { type: "search", placeholder, "aria-label": placeholder, value: filter, input }), table];
}

const plainTable = (headings, rows) =>
  html("table", {}, html("tr", {}, headings.map((text) => html("th", {}, text))),
    rows.map((row) => html("tr", {}, row.map((text) => html("td", {}, text)))));

function showViews() {
  const views = kernels.length ? { Kernels: kernelTable, Fusion: fusionGraph, Roofline: roofline, Memory: memoryPlan } : {};
  const { fallbacks, history } = report;
  views[`In PyTorch (${fallbacks.length})`] = () =>
    fallbacks.length
      ? plainTable(["Operation", "Source", "Reason"], fallbacks.map((item) => [item.operation, item.source, item.reason]))
      : note(kernels.length ? "The whole call is compiled." : "Nothing is compiled yet: call the model first.");
  if (report.quantisation) {
    const rows = report.quantisation.map((layer) => [layer.weight, layer.operation, layer.form, layer.error]);
    views.Quantisation = () => plainTable(["Weight", "Operation", "Stored as", "Error in its result"], rows);
  }
  views[`Compilations (${history.length})`] = () =>
    plainTable(["Reason", "Inputs", "Took"],
      history.map((item) => [item.reason, item.inputs, `${duration(item.seconds)}${item.from_cache ? ", from the cache" : ""}`]));
  tabs(byId("views"), byId("view"), views, view, (name) => ((view = name), highlight(name === "Fusion")));
}

function showHeader() {
  document.title = `${report.title} · aicomp`;
  byId("title").textContent = report.title;
  const method = report.callsTimed > 1
    ? `Times are medians of ${report.callsTimed} calls.`
    : "Times are those of the latest call, and a first call is slow. aicomp.explain(fast, *inputs) gives medians.";
  byId("subtitle").textContent = `Compiled by aicomp for ${report.target}. ${totalSeconds ? method : ""}`;
  const rate = sum(kernels, (kernel) => (kernel.seconds ? kernel.flops : 0)) / totalSeconds;
  const totals = [
    [duration(totalSeconds), "in kernels"],
    [kernels.length, ops.length ? `launches, from ${counted(opCount(), "op")}` : "launches"],
    [groups.size, "distinct kernels"],
    [report.fallbacks.length, "left to PyTorch"],
    [size(report.workspaceBytes), "of workspace"],
    ...(roof ? [[`${digits(rate / 1e9)} GFLOP/s`, `${percent(rate / roof.flops)} of the float32 peak`]] : []),
  ];
  fill(byId("totals"), {}, totals.map(([value, name]) => html("div", {}, html("dt", {}, name), html("dd", {}, String(value)))));
  const share = (kernel) => (totalSeconds ? (kernel.seconds ?? 0) / totalSeconds : 1 / kernels.length);
  fill(byId("timeline"), {}, kernels.map((kernel) => html("div", { ...standsFor(kernel), style: `width: ${100 * share(kernel)}%` })));
  fill(byId("legend"), {}, [...Map.groupBy(kernels, (kernel) => kernel.kind)].map(([kind, members]) =>
    html("span", { class: kind }, html("span", { class: "swatch" }), `${LABELS[kind]} ${percent(sum(members, share))}`)));
}

document.addEventListener("click", ({ target }) => {
  const node = target.closest("[data-kernel]");
  if (node) select(Number(node.dataset.kernel), !byId("view").contains(node));
});
document.addEventListener("keydown", (event) => {
  if (!chosen || event.altKey || event.metaKey || event.target.matches("input, #detail [role=tabpanel]")) return;
  if (event.key === "Enter" && event.target.matches("tr")) event.target.click();
  const change = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (change) select(chosen.number + change, true);
});
document.addEventListener("pointermove", ({ target, clientX, clientY }) => {
  const [node, tooltip] = [target.closest?.("#timeline div, .mark"), byId("tooltip")];
  tooltip.hidden = !node;
  if (!node) return;
  const kernel = kernels[node.dataset.kernel];
  const lines = [`${kernel.number + 1}. ${kernel.name}, ${duration(kernel.seconds)}`, shortened(kernel.summary, 120), node.dataset.more];
  tooltip.textContent = lines.filter(Boolean).join("\n");
  tooltip.style.left = `${Math.max(Math.min(clientX + 12, innerWidth - tooltip.offsetWidth - 8), 0)}px`;
  tooltip.style.top = `${clientY + 16}px`;
});
addEventListener("resize", () => document.activeElement.matches("input") || showViews());

showHeader();
const costliest = [...groups.values()].sort((a, b) => sum(b, (k) => k.seconds ?? 0) - sum(a, (k) => k.seconds ?? 0))[0];
if (costliest) select(costliest[0].number);
else byId("detail").append(note("No kernel ran in the latest call."));
showViews();
