"use strict";
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const svg = byId("timeline");
const ROW = 44, BAR = 20, TOP = 18, RIGHT = 32, CHARACTER = 7;
const MARKS = { sample: "▾", label: "╷", cause: "◆", end: "✕" };
const left = 24 + 7.5 * Math.max(...data.tracks.map((track) => track.name.length));
const lives = data.tracks.filter((track) => track.alive);
const whole = {
  start: Math.min(...lives.map((track) => track.spans[0]?.[0] ?? 0), data.window.start),
  end: Math.max(...lives.map((track) => track.alive[1]), data.window.end),
  knee: null,
};
let view = data.window;

// Time runs evenly up to the knee, if there is one, and faster after it.
const width = () => Math.max(svg.clientWidth - left - RIGHT, 1);
const anchors = () =>
  view.knee === null
    ? [[view.start, left], [view.end, left + width()]]
    : [[view.start, left], [view.knee, left + width() * (1 - data.waitShare)], [view.end, left + width()]];

function along(value, from, to) {
  const points = anchors();
  const [a, b] = points.length > 2 && value > points[1][from] ? points.slice(1) : points;
  return a[to] + ((value - a[from]) / (b[from] - a[from])) * (b[to] - a[to]);
}
const xOf = (time) => along(Math.min(Math.max(time, view.start), view.end), 0, 1);
const timeAt = (x) => along(x, 1, 0);

function duration(seconds, step = 0) {
  const size = Math.abs(seconds);
  const [unit, per] = size < 1 ? ["ms", 1e-3] : size >= 120 && !(step % 60) ? ["min", 60] : ["s", 1];
  const digits = step ? Math.max(0, Math.ceil(-Math.log10(step / per))) : 2;
  return `${Number((size / per).toFixed(digits))} ${unit}`;
}
const moment = (time, step) => (Math.abs(time) < 1e-9 ? "0" : (time < 0 ? "−" : "+") + duration(time, step));

function add(tag, attributes, text) {
  const element = document.createElementNS(svg.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  if (text !== undefined) element.textContent = text;
  return svg.appendChild(element);
}

function bar(from, to, y, height, attributes) {
  if (to < view.start || from > view.end) return;
  const x = xOf(from);
  add("rect", { x, y: y - height / 2, width: Math.max(xOf(to) - x, 1.5), height, ...attributes });
}

function drawTrack(track, number) {
  const y = TOP + number * ROW + BAR / 2, blame = track.isCulprit ? " culprit" : "";
  add("text", { x: left - 8, y: y + 4, class: "name" + blame }, (blame && "▶ ") + track.name);
  if (track.alive) bar(...track.alive, y, BAR, { class: "working" });
  const long = [...track.gaps.slice(-1)];
  for (const gap of track.gaps) bar(...gap, y, BAR, { class: "gap" });
  let drawnTo = -Infinity;
  track.spans.forEach(([start, blocked, end, style], index) => {
    // Calls that fall within a pixel of the last one would only slow the page down.
    if (!style && xOf(end) < drawnTo + 1) return;
    if (!style && end >= view.start) drawnTo = xOf(end);
    const id = { "data-span": `${number} ${index}` };
    if (xOf(blocked) - xOf(start) > 2 || blocked === end) bar(start, blocked, y, 6, { class: "flight", ...id });
    if (end > blocked) bar(blocked, style === 1 && end >= track.alive[1] ? Infinity : end, y, BAR, { class: `style${style}`, ...id });
    if (style === 1 + track.isCulprit) long.push([blocked, end]);
  });
  let labelledTo = -Infinity;
  for (const [at, kind, text] of track.marks) {
    if (at < view.start || at > view.end || (kind === "label" && xOf(at) < labelledTo + 8)) continue;
    if (kind === "label") labelledTo = xOf(at);
    add("text", { x: xOf(at), y: y - BAR / 2 - 2, class: "mark", "data-text": text }, MARKS[kind]);
  }
  drawCaption(track.caption, y, blame, long);
}

function drawCaption(caption, y, blame, bars) {
  const room = ([from, to]) => xOf(to) - xOf(from);
  const host = bars.find((one) => room(one) > caption.length * CHARACTER + 12);
  if (host) return add("text", { x: xOf(host[0]) + 8, y: y + 4, class: "inside" + blame }, caption);
  const fitting = caption.slice(0, width() / CHARACTER);
  add("text", { x: left + width(), y: y + BAR / 2 + 12, "text-anchor": "end", class: "note" + blame }, fitting);
}

function drawAxis(y) {
  add("line", { x1: left, x2: left + width(), y1: y, y2: y });
  const points = anchors();
  let lastX = -Infinity;
  for (let part = 1; part < points.length && (part > 1 ? data.hasDurations : data.isTimed); part++) {
    const [[from, x1], [to, x2]] = points.slice(part - 1);
    const least = ((to - from) * 90) / (x2 - x1), unit = least > 30 ? 60 : 1;
    const power = unit * 10 ** Math.floor(Math.log10(least / unit));
    const step = [1, 2, 5, 10].map((n) => n * power).find((size) => size >= least);
    for (let n = Math.ceil(from / step); n * step <= to; n++) {
      const x = xOf(n * step);
      if (x - lastX < 60) continue;
      add("line", { x1: x, x2: x, y1: y, y2: y + 4 });
      add("text", { x: (lastX = x), y: y + 17, class: "tick" }, moment(n * step, step));
    }
  }
  let label = data.isTimed ? `time from ${data.zeroIs}` : "order of events; the evidence has no times";
  if (view.knee !== null) {
    add("line", { x1: xOf(view.knee), x2: xOf(view.knee), y1: y - 14, y2: y + 6, class: "knee" });
    if (data.isTimed) label += "; right of the dashed line it is compressed";
  }
  add("text", { x: left + width() / 2, y: y + 34, class: "tick note" }, label);
}

function show(next) {
  view = next;
  const axis = TOP + data.tracks.length * ROW;
  svg.replaceChildren();
  svg.setAttribute("height", axis + 40);
  Object.assign(svg.dataset, { start: view.start, end: view.end });
  data.tracks.forEach(drawTrack);
  drawAxis(axis);
}

// The first zoom or pan leaves the compressed view for an even one, of the side that it is on.
function evenAround(time) {
  if (view.knee === null) return view;
  const [start, end] = time <= view.knee ? [view.start, 2 * view.knee - view.start] : [2 * view.knee - view.end, view.end];
  return { start, end, knee: null };
}

function zoom(factor, time) {
  const { start, end } = evenAround(time), length = (end - start) * factor;
  if (length < 1e-5 && factor < 1) return;
  if (length > whole.end - whole.start && factor > 1) return show(whole);
  show({ start: time - (time - start) * factor, end: time + (end - time) * factor, knee: null });
}

function detailsOf(element) {
  if (element.dataset.text) return data.texts[element.dataset.text];
  if (!element.dataset.span) return "";
  const [number, index] = element.dataset.span.split(" "), track = data.tracks[number];
  const [start, , end, style, ...told] = track.spans[index];
  const [name, details, site, outcome] = told.map((text) => data.texts[text]);
  const who = track.shows === null ? track.name : `rank ${track.shows}, shown for ${track.name}`;
  const when = data.isTimed && `issued at ${moment(start)}`;
  const took = data.hasDurations && end > start && `${style ? "open for" : "took"} ${duration(end - start)}`;
  const times = [when, took].filter(Boolean).join(", ");
  return [`${name} on ${who}`, details, site && `at ${site}`, times, outcome].filter(Boolean).join("\n");
}

function tell(box, text) {
  box.textContent = text;
  box.hidden = !text;
}

const pointerX = (event) => event.clientX - svg.getBoundingClientRect().left;
const focus = () => (view.start < 0 && view.end > 0 ? 0 : (view.start + view.end) / 2);
let draggedFrom = null;

svg.addEventListener("wheel", (event) => {
  if (pointerX(event) < left) return;
  event.preventDefault();
  zoom(Math.exp(Math.max(Math.min(event.deltaY, 300), -300) / 400), timeAt(pointerX(event)));
}, { passive: false });
svg.addEventListener("pointerdown", (event) => (draggedFrom = pointerX(event)));
addEventListener("pointerup", () => (draggedFrom = null));
svg.addEventListener("pointermove", (event) => {
  const moved = draggedFrom === null ? 0 : draggedFrom - pointerX(event), tooltip = byId("tooltip");
  if (Math.abs(moved) > 2) {
    const { start, end } = evenAround(timeAt(draggedFrom)), shift = (moved / width()) * (end - start);
    draggedFrom = pointerX(event);
    show({ start: start + shift, end: end + shift, knee: null });
  }
  tell(tooltip, moved ? "" : detailsOf(event.target));
  tooltip.style.left = "0";
  tooltip.style.left = `${Math.max(Math.min(event.clientX + 14, innerWidth - tooltip.offsetWidth - 20), 0)}px`;
  tooltip.style.top = `${Math.min(event.clientY + 16, innerHeight - tooltip.offsetHeight - 4)}px`;
});
svg.addEventListener("pointerleave", () => tell(byId("tooltip"), ""));
svg.addEventListener("click", (event) => tell(byId("details"), detailsOf(event.target)));
byId("incident").addEventListener("click", () => show(data.window));
byId("everything").addEventListener("click", () => show(whole));
byId("zoom-in").addEventListener("click", () => zoom(0.5, focus()));
byId("zoom-out").addEventListener("click", () => zoom(2, focus()));
addEventListener("resize", () => show(view));
show(view);
