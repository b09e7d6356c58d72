import { $, count, duration, figure, hitRate, make, patch, percent } from "./dom.js";

const FEWEST_POINTS = 19; // in a chart, which starts with the first request
const rate = (value) => `${Number(value.toPrecision(2))}/s`;
const clock = ({ time }) => new Date(1000 * time).toLocaleTimeString();

// Each line is [label, class, its headline figure, its value at each point or null].
function chart(id, points, format, least, lines) {
  const [width, height, left] = [320, 90, 44];
  const top = Math.max(least, ...lines.flatMap(([, , , values]) => values));
  const x = (n) => left + (n * (width - left - 2)) / (points.length - 1);
  const y = (value) => 6 + (1 - value / top) * (height - 6);
  const grid = [0, top / 2, top].flatMap((value) => [
    make("path", { class: "grid", d: `M${left} ${y(value)}H${width}` }),
    make("text", { x: left - 4, y: y(value) + 3, "text-anchor": "end" }, format(value)),
  ]);
  const step = (values) => (value, n) =>
    value === null ? "" : `${(values[n - 1] ?? null) === null ? "M" : "L"}${x(n)} ${y(value)}h0`;
  const paths = lines.map(([, kind, , values]) => make("path", { class: kind, d: values.map(step(values)).join("") }));
  const figures = lines.map(([label, kind, shown]) => make("span", { class: `figure ${kind}` }, make("b", {}, shown), ` ${label}`));
  const axis = [
    make("text", { x: left, y: height + 14 }, clock(points[0])),
    make("text", { x: width, y: height + 14, "text-anchor": "end" }, clock(points.at(-1))),
  ];
  const span = make("small", {}, "in the last 5 minutes");
  patch($(id), make("div", {}, ...figures), span, make("svg", { viewBox: `0 0 ${width} ${height + 18}` }, ...grid, ...axis, ...paths));
}

export function showCharts({ history }) {
  if (!history) return ["hits", "latency", "traffic"].forEach((id) => patch($(id)));
  const { recent, points: all } = history;
  const first = all.findIndex((point) => point.requests);
  const points = all.slice(Math.max(0, Math.min(first, all.length - FEWEST_POINTS)));
  const ended = points.slice(0, -1); // The last point is still filling, and would make a rate dip.
  const times = (field) => [figure(recent[field], duration), points.map((point) => point[field])];
  const counts = (field) => [count(recent[field]), ended.map((point) => point[field] / (all[1].time - all[0].time))];
  chart("hits", points, percent, 1, [["", "warm", figure(hitRate(recent), percent), points.map(hitRate)]]);
  chart("latency", points, duration, 0.01, [
    ["median", "cool", ...times("first_token_p50")],
    ["p90", "warm", ...times("first_token_p90")],
  ]);
  chart("traffic", ended, rate, 1, [
    ["in all", "cool", ...counts("requests")],
    ["429 or 5xx", "bad", ...counts("errors")],
    ["other 4xx", "warm", ...counts("invalid")],
  ]);
}
