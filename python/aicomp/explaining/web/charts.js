// The roofline and the memory plan.

const MARGIN = { left: 72, right: 24, top: 16, bottom: 44 };

function axes(width, height, columns, rows, titles) {
  const [right, bottom] = [width - MARGIN.right, height - MARGIN.bottom];
  const label = (x, y, anchor, text) => svg("text", { x, y, class: "muted", "text-anchor": anchor }, text);
  const upright = label(-(MARGIN.top + bottom) / 2, 16, "middle", titles[1]);
  upright.setAttribute("transform", "rotate(-90)");
  return [
    columns.map(([x, text]) => [
      svg("line", { class: "grid", x1: x, x2: x, y1: MARGIN.top, y2: bottom }),
      label(x, bottom + 16, "middle", text),
    ]),
    rows.map(([y, text]) => [
      svg("line", { class: "grid", x1: MARGIN.left, x2: right, y1: y, y2: y }),
      label(MARGIN.left - 6, y + 4, "end", text),
    ]),
    label((MARGIN.left + right) / 2, height - 8, "middle", titles[0]),
    upright,
  ];
}

function logarithmic(values, from, to) {
  const powers = values.map(Math.log10);
  const [low, high] = [-most(powers, (power) => -power) - 0.3, most(powers, Number) + 0.3];
  const place = (value) => from + ((Math.log10(value) - low) / (high - low)) * (to - from);
  const decades = Array.from({ length: high - low + 2 }, (_, step) => 10 ** (Math.floor(low) + step));
  const ticks = decades.flatMap((tick) => [tick, 3 * tick]).filter((tick) => tick >= 10 ** low && tick <= 10 ** high);
  return Object.assign(place, { ends: [10 ** low, 10 ** high], ticks: ticks.map((tick) => [place(tick), digits(tick)]) });
}

function roofline(width, height) {
  const points = [...groups.values()]
    .map((group) => ({ kernel: group[0], seconds: sum(group, (kernel) => kernel.seconds ?? 0), count: group.length }))
    .filter(({ kernel, seconds }) => seconds && kernel.flops && kernel.bytes)
    .map((point) => ({ ...point, intensity: point.kernel.flops / point.kernel.bytes }))
    .map((point) => ({ ...point, rate: (point.kernel.flops * point.count) / point.seconds / 1e9 }))
    .sort((first, second) => second.seconds - first.seconds);
  if (!roof || !points.length) return note("No kernel that does floating-point arithmetic has been timed.");
  height = Math.max(height - 76, 300);
  const [peak, slope] = [roof.flops / 1e9, roof.bandwidth / 1e9];
  const x = logarithmic([peak / slope, ...points.map((point) => point.intensity)], MARGIN.left, width - MARGIN.right);
  const y = logarithmic([peak, ...points.map((point) => point.rate)], height - MARGIN.bottom, MARGIN.top);
  const start = Math.max(x.ends[0], y.ends[0] / slope);
  const corners = [[start, start * slope], [peak / slope, peak], [x.ends[1], peak]].map(([a, b]) => [x(a), y(b)]);
  const angle = (Math.atan2(corners[1][1] - corners[0][1], corners[1][0] - corners[0][0]) * 180) / Math.PI;
  const chart = svg(
    "svg",
    { width, height, role: "img", "aria-label": "Roofline" },
    axes(width, height, x.ticks, y.ticks, ["FLOP for each byte read or written", "GFLOP/s"]),
    svg("polyline", { class: "roof", points: corners.join(" ") }),
    svg("text", { x: corners[2][0], y: corners[2][1] - 7, "text-anchor": "end" }, `float32 peak, ${digits(peak)} GFLOP/s`),
    svg("text", { x: 12, y: -7, transform: `translate(${corners[0]}) rotate(${angle})` }, `memory, ${digits(slope)} GB/s`),
    points.map(({ kernel, intensity, rate, seconds }) => {
      const place = { cx: x(intensity), cy: y(rate), r: 4 + 22 * Math.sqrt(seconds / totalSeconds) };
      return svg("circle", { ...standsFor(kernel, "mark"), ...place });
    }),
  );
  const caveat = "Data in the caches, or arithmetic in fewer bits, can pass the roof, which was measured on this host.";
  return [chart, note(`A circle is a kernel, and its area the time of all its launches. ${caveat}`)];
}

function memoryPlan(width, height) {
  const { allocations } = report;
  if (!allocations.length) return note("No plan to show: no tensor lies between two kernels, or the model was loaded.");
  height = Math.max(height - 76, 300);
  const end = most(allocations, (item) => item.offset + item.bytes);
  const x = (launch) => MARGIN.left + (launch / kernels.length) * (width - MARGIN.left - MARGIN.right);
  const y = (offset) => height - MARGIN.bottom - (offset / end) * (height - MARGIN.bottom - MARGIN.top);
  const steps = (limit, step) => Array.from({ length: Math.floor(limit / step) + 1 }, (_, number) => number * step);
  const every = [1, 2, 5, 10, 20, 50, 100, 200, 500].find((step) => kernels.length / step <= 12) ?? 1000;
  const columns = steps(kernels.length, every).filter(Boolean).map((launch) => [x(launch - 0.5), String(launch)]);
  const rows = steps(end, 2 ** Math.ceil(Math.log2(end / 8))).map((offset) => [y(offset), size(offset)]);
  const chart = svg(
    "svg",
    { width, height, role: "img", "aria-label": "Memory plan" },
    axes(width, height, columns, rows, ["Launch", ""]),
    allocations.map(({ offset, bytes, first, last }) =>
      svg("rect", {
        ...standsFor(kernels[first], "mark"),
        "data-more": `${size(bytes)} at offset ${offset.toLocaleString("en")}, kept until launch ${last + 1}`,
        x: x(first),
        y: y(offset + bytes),
        width: x(last + 1) - x(first),
        height: Math.max(y(offset) - y(offset + bytes), 1.5),
      }),
    ),
  );
  const saving = `${counted(allocations.length, "tensor")} of ${size(sum(allocations, (item) => item.bytes))} in all`;
  return [chart, note(`A box is a tensor, from the launch that writes it to the last that reads it. ${saving} share ${size(end)}.`)];
}
