// The report, and the small pieces that every view is made of. Strings only ever become text nodes.

const packed = Uint8Array.from(atob(document.getElementById("data").textContent), (letter) => letter.charCodeAt(0));
const report = await new Response(new Blob([packed]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
const { kernels, ops, roof } = report;

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else if (value !== null) node.setAttribute(name, value);
  }
  for (const child of children.flat(3)) if (child !== null) node.append(child);
  return node;
}
const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const note = (text) => html("p", { class: "note" }, text);

const sum = (items, measure) => items.reduce((total, item) => total + measure(item), 0);
const most = (items, measure) => items.reduce((best, item) => Math.max(best, measure(item)), -Infinity);
const digits = (number) => Number(number.toPrecision(3)).toLocaleString("en", { maximumSignificantDigits: 3 });
const percent = (share) => `${(100 * share).toFixed(share < 0.1 ? 1 : 0)}%`;
const counted = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
const shortened = (text, length) => (text.length > length ? `${text.slice(0, Math.max(length - 1, 0))}…` : text);

function scaled(number, units, step) {
  const power = Math.min(Math.max(Math.floor(Math.log(number) / Math.log(step)), 0), units.length - 1);
  return `${digits(number / step ** power)} ${units[power]}`;
}
const duration = (seconds) => (seconds ? scaled(seconds * 1e9, ["ns", "µs", "ms", "s"], 1000) : "–");
const size = (bytes) => scaled(bytes, ["B", "KiB", "MiB", "GiB"], 1024);
const flops = (count) => scaled(count, ["FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP"], 1000);

// A kernel is of the first kind that one of its operations matches.
const KINDS = [
  ["attention", "Attention", /attention/],
  ["convolution", "Convolution", /conv/],
  ["product", "Matrix product", /mm|matmul|linear|\.mv/],
  ["reduction", "Reduction", /norm|softmax|sum|mean|pool|var|amax|amin|sort|topk/],
];
const LABELS = { ...Object.fromEntries(KINDS), map: "Elementwise", movement: "Data movement" };
const DECORATIONS = /^(aten|prims)\._?(native_)?|_legit.*|_with_indices$|_for_cpu$/g;
const isView = /^(unsafe_view|view|t|transpose|permute|expand|(un)?squeeze|slice|select|clone|alias|detach)$/;

const totalSeconds = sum(kernels, (kernel) => kernel.seconds ?? 0);
const groups = new Map(); // The launches of each function.
kernels.forEach((kernel, number) => {
  const names = kernel.operations.map((name) => name.replace(DECORATIONS, ""));
  const telling = names.filter((name) => !isView.test(name));
  const kind = KINDS.find(([, , pattern]) => kernel.operations.some((name) => pattern.test(name)));
  const key = kernel.function ?? kernel.name;
  if (!groups.has(key)) groups.set(key, []);
  groups.get(key).push(kernel);
  kernel.number = number;
  kernel.group = groups.get(key);
  kernel.kind = kind ? kind[0] : kernel.flops ? "map" : "movement";
  kernel.summary = (telling.length ? telling : names).join(", ") || "copy";
  kernel.shapes = (kernel.results.match(/\w+\[[^\]]*\](?= axes| as the)/g) ?? []).join(", ");
});

// The least time that the roofline allows, and which side of it says so.
function floorOf(kernel) {
  const [arithmetic, memory] = [kernel.flops / roof.flops, kernel.bytes / roof.bandwidth];
  return { seconds: Math.max(arithmetic, memory), side: arithmetic > memory ? "arithmetic" : "memory" };
}

// Whatever has these attributes selects the kernel when it is clicked, and is highlighted with it.
const standsFor = (kernel, classes = "") => ({ class: `${kernel.kind} ${classes}`, "data-kernel": kernel.number });

function tabs(bar, panel, pages, first, onChange) {
  const buttons = Object.keys(pages).map((name) => html("button", { role: "tab", click: () => show(name) }, name));
  function show(name) {
    for (const button of buttons) button.setAttribute("aria-selected", button.textContent === name);
    panel.replaceChildren(...[pages[name](panel.clientWidth, panel.clientHeight)].flat());
    panel.scrollTo(0, 0);
    onChange(name);
  }
  bar.replaceChildren(...buttons);
  show(first in pages ? first : Object.keys(pages)[0]);
}
