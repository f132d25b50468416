"use strict";

const data = JSON.parse(document.getElementById("chart-data").textContent);
const ARM_COLOURS = { eager: "#e08a1e", compiled: "#1f5fa8" };
const PALETTE = ["#1f5fa8", "#e08a1e", "#2a9d6f", "#9aa3b0", "#c8453b", "#8461b5", "#35a7c9", "#8c6240"];
const MOST_ROWS = 40;
const LOG_AXIS = { type: "log", dtick: "D2", tickformat: ",~r" };
const CONFIG = { responsive: true, displaylogo: false, modeBarButtons: [["toImage", "resetScale2d"]] };

// Plotly reads some tags in its labels, so users' text is escaped like HTML.
const escaped = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const nameOf = (item) => data.labels[item.setup] + (item.arm ? `, ${item.arm}` : "");
const number = (value) => value.toLocaleString("en-US", { maximumSignificantDigits: 4 });
const unitsOf = (items) => [...new Set(items.map((item) => item.unit))].join(" or ");
const largest = (values) => values.reduce((a, b) => Math.max(a, b), 0);
const isWide = (values) => largest(values) * largest(values.map((value) => 1 / value)) > 20;

function wrapped(text, width = 70, mostLines = 6) {
  const lines = text.match(new RegExp(`\\S.{0,${width - 1}}(?=\\s|$)|\\S{${width}}`, "gs")) ?? [];
  return lines.slice(0, mostLines).map(escaped).join("<br>") + (lines.length > mostLines ? "..." : "");
}

function sizeUnit(bytes) {
  return largest(bytes) >= 2 ** 30 ? ["GiB", 2 ** 30] : ["MiB", 2 ** 20];
}

// Rows are placed by number, since two long names may look alike once they are cut.
function rowLayout(items) {
  const narrow = window.innerWidth < 800;
  return {
    height: 110 + (narrow ? 44 : items.some((item) => nameOf(item).length > 70) ? 30 : 22) * items.length,
    yaxis: {
      tickvals: items.map((_, row) => row),
      ticktext: items.map((item) => wrapped(nameOf(item), narrow ? 24 : 70, narrow ? 3 : 2)),
      tickfont: { size: 11 },
      range: [items.length - 0.5, -0.5],
      zeroline: false,
      fixedrange: true,
    },
  };
}

function tradeOffs(keep) {
  const points = data.points.filter((point) => keep(point) && point.memory);
  if (!points.length) return { remark: "No good run has both a throughput and a peak memory." };
  const [unit, bytes] = sizeUnit(points.map((point) => point.memory));
  const trace = (name, chosen, marker) => ({
    name,
    marker,
    mode: "markers",
    x: chosen.map((point) => point.memory / bytes),
    y: chosen.map((point) => point.rate),
    hovertext: chosen.map((p) => `${wrapped(nameOf(p))}<br>${number(p.rate)} ${p.unit}, ${number(p.memory / bytes)} ${unit}`),
    hoverinfo: "text",
  });
  const best = points.filter((point) => point.best);
  const front = best.flatMap((point, i) => (i && best[i - 1].contest !== point.contest ? [null, point] : [point]));
  const traces = [
    {
      mode: "lines",
      x: front.map((point) => point && point.memory / bytes),
      y: front.map((point) => point && point.rate),
      line: { color: "#2a9d6f", width: 1 },
      showlegend: false,
      hoverinfo: "skip",
    },
    ...Object.entries(ARM_COLOURS).map(([arm, color]) =>
      trace(arm, points.filter((point) => point.arm === arm), { color, size: 8, opacity: 0.8 }),
    ),
    trace("best trade-off", best, { symbol: "circle-open", size: 16, color: "#2a9d6f", line: { width: 2 } }),
  ];
  const axis = (text, values) => ({ title: { text }, ...(isWide(values) ? LOG_AXIS : { rangemode: "tozero" }) });
  const layout = {
    xaxis: axis(`peak memory of the worst rank, ${unit}`, points.map((point) => point.memory)),
    yaxis: axis(`${unitsOf(points)}, all ranks`, points.map((point) => point.rate)),
  };
  const mixed = new Set(points.map((point) => data.workloads[point.setup])).size > 1;
  return { traces, layout, remark: mixed ? "These are different workloads; choose one above to compare like with like." : "" };
}

function speedups(keep) {
  const all = data.speedups.filter(keep).sort((a, b) => b.value - a.value);
  if (!all.length) return { remark: "No good run timed both arms." };
  const cut = all.length > MOST_ROWS;
  const rows = cut ? [...all.slice(0, MOST_ROWS / 2), ...all.slice(-MOST_ROWS / 2)] : all;
  const kindOf = ({ interval }) => (interval?.[0] > 1 ? "faster" : interval?.[1] < 1 ? "slower" : "unclear");
  const traces = Object.entries({ faster: "#1f5fa8", unclear: "#7d8694", slower: "#c8453b" }).map(([kind, color]) => {
    const chosen = rows.filter((row) => kindOf(row) === kind);
    const reach = (end) => chosen.map((row) => (row.interval ? Math.abs(row.interval[end] - row.value) : 0));
    const range = (row) => (row.interval ? ` (${row.interval.map((end) => end.toFixed(2)).join(" to ")})` : "");
    return {
      name: kind,
      mode: "markers",
      marker: { color, size: 8 },
      x: chosen.map((row) => row.value),
      y: chosen.map((row) => rows.indexOf(row)),
      error_x: { type: "data", array: reach(1), arrayminus: reach(0), color },
      hovertext: chosen.map((row) => `${wrapped(nameOf(row))}<br>${row.value.toFixed(2)}x${range(row)}`),
      hoverinfo: "text",
    };
  });
  const layout = {
    ...rowLayout(rows),
    xaxis: { title: { text: "speed-up" }, ticksuffix: "x" },
    shapes: [{ type: "line", x0: 1, x1: 1, yref: "paper", y0: 0, y1: 1, line: { dash: "dot", width: 1 } }],
  };
  const remark = `The ${MOST_ROWS / 2} highest and the ${MOST_ROWS / 2} lowest of ${all.length}. The table has them all.`;
  return { traces, layout, remark: cut ? remark : "" };
}

function scaling(keep) {
  const all = data.curves.filter(keep);
  if (!all.length) return { remark: "No setup ran on more than one number of ranks. Sweep nproc to see curves." };
  const curves = all.slice(0, PALETTE.length);
  const traces = curves.flatMap((curve, index) => {
    const name = nameOf(curve).replace(/ (world_size|nodes)=\d+/g, "");
    const ideal = curve.ranks.map((ranks) => (curve.rates[0] * ranks) / curve.ranks[0]);
    const shared = { x: curve.ranks, legendgroup: String(index) };
    const color = PALETTE[index];
    const hover = (rate, i) => `${wrapped(name)}<br>${number(rate)} ${curve.unit}, ${Math.round((100 * rate) / ideal[i])}% of ideal`;
    return [
      { ...shared, y: ideal, mode: "lines", line: { color, dash: "dot", width: 1 }, showlegend: false, hoverinfo: "skip" },
      { ...shared, y: curve.rates, name: wrapped(name, 50, 3), line: { color }, hovertext: curve.rates.map(hover), hoverinfo: "text" },
    ];
  });
  const layout = {
    xaxis: { title: { text: "ranks (dotted: ideal)" }, type: "log", tickvals: [...new Set(curves.flatMap((curve) => curve.ranks))] },
    yaxis: { title: { text: `${unitsOf(curves)}, all ranks` }, ...LOG_AXIS },
    legend: window.innerWidth < 800 ? { orientation: "h", y: -0.2 } : { font: { size: 11 } },
  };
  return { traces, layout, remark: all.length > curves.length ? `The first ${curves.length} of ${all.length} curves.` : "" };
}

function memory(keep) {
  const all = data.points.filter((point) => keep(point) && point.parts);
  if (!all.length) return { remark: "No good run has a memory breakdown." };
  const cut = all.length > MOST_ROWS;
  const rows = cut ? all.filter((point) => point.best).slice(0, MOST_ROWS) : all;
  const [unit, bytes] = sizeUnit(rows.map((row) => row.memory));
  const parts = new Set(["parameters", "gradients", "optimizer", ...rows.flatMap((row) => Object.keys(row.parts))]);
  const traces = [...parts].map((part, index) => {
    const x = rows.map((row) => (row.parts[part] ?? 0) / bytes);
    return {
      type: "bar",
      orientation: "h",
      name: escaped(part),
      x,
      y: rows.map((_, row) => row),
      marker: { color: PALETTE[index % PALETTE.length] },
      hovertext: rows.map((row, i) => `${wrapped(nameOf(row))}<br>${escaped(part)}: ${number(x[i])} ${unit}`),
      hoverinfo: "text",
    };
  });
  const layout = { ...rowLayout(rows), barmode: "stack", xaxis: { title: { text: unit } } };
  return { traces, layout, remark: cut ? `${rows.length} of ${all.length} arms, all of them best trade-offs.` : "" };
}

function drawCharts(workload) {
  const keep = (item) => workload === "" || String(data.workloads[item.setup]) === workload;
  for (const [id, build] of Object.entries({ "trade-offs": tradeOffs, speedups, scaling, memory })) {
    const { traces, layout, remark } = build(keep);
    const chart = document.querySelector(`#${id} .chart`);
    document.querySelector(`#${id} .remark`).textContent = remark;
    Plotly.purge(chart);
    chart.hidden = !traces;
    if (!traces) continue;
    const height = layout.height ?? 460;
    chart.style.height = `${height}px`;
    const look = {
      margin: { t: 36, r: 16, b: 56 },
      font: { family: "system-ui, sans-serif" },
      hovermode: "closest",
      showlegend: true,
      legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal" },
    };
    layout.xaxis.automargin = layout.yaxis.automargin = true;
    Plotly.newPlot(chart, traces, { ...look, ...layout, height }, CONFIG);
  }
}

function sortTable(heading) {
  const isText = heading.classList.contains("text");
  const before = heading.getAttribute("aria-sort");
  const ascending = before ? before === "descending" : isText;
  for (const other of heading.parentElement.children) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", ascending ? "ascending" : "descending");

  const body = document.querySelector("#table tbody");
  const order = isText ? new Intl.Collator("en", { numeric: true }).compare : (a, b) => a - b;
  const rows = [...body.rows].map((row) => {
    const cell = row.cells[heading.cellIndex];
    return { row, key: isText ? cell.textContent : cell.dataset.value };
  });
  // An unknown figure is neither the best nor the worst, so it comes last either way.
  const known = rows.filter(({ key }) => key !== undefined).sort((a, b) => order(a.key, b.key) * (ascending ? 1 : -1));
  body.replaceChildren(...[...known, ...rows.filter(({ key }) => key === undefined)].map(({ row }) => row));
}

function showWorkload(workload) {
  for (const item of document.querySelectorAll("[data-workload]")) {
    item.hidden = workload !== "" && item.dataset.workload !== workload;
  }
  drawCharts(workload);
}

for (const heading of document.querySelectorAll("#table th")) {
  heading.addEventListener("click", () => sortTable(heading));
}
document.querySelector("#table tbody").addEventListener("click", ({ target }) => {
  if (target.hash) document.querySelector(target.hash).parentElement.open = true;
});
const chooser = document.getElementById("workload");
chooser?.addEventListener("change", () => showWorkload(chooser.value));
showWorkload(chooser?.value ?? "");
