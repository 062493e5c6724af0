// Draws the graph, and handles the pointer and the search box. Strings from the run are never parsed as HTML.
const MAX_LISTED = 40, READABLE_ZOOM = 0.7;
const PHASE_COLOURS = { forward: "c0", backward: "c2", optimizer: "c3", prepare: "c5" };
const byId = id => document.getElementById(id);
const canvas = byId("canvas"), scene = byId("scene"), nodeOf = new WeakMap();
const view = { x: 0, y: 0, zoom: 1 };
let chosen = null, matches = new Set();

function shape(parent, tag, attributes, text = "") {
  const element = parent.appendChild(document.createElementNS(canvas.namespaceURI, tag));
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return element;
}

const write = (parent, tag, text) => Object.assign(parent.appendChild(document.createElement(tag)), { textContent: text });
const classes = flags => Object.keys(flags).filter(name => flags[name]).join(" ");
const visible = node => ancestry(node).find(box => !box.open);

function curve(from, to) {
  if (from.parent === root && to.parent === root) {
    const x = from.left + from.width, y = from.top + 19, rise = to.place - from.place > 1 ? 24 : 0;
    if (!rise) return `M${x} ${y}H${to.left}`;
    return `M${x - 20} ${from.top}C${x} ${from.top - rise} ${to.left} ${to.top - rise} ${to.left + 20} ${to.top}`;
  }
  const x1 = from.left + from.width / 2, y1 = from.top + from.height, x2 = to.left + to.width / 2, y2 = to.top;
  const bend = Math.min(60, Math.abs(y2 - y1) / 2), bow = y2 - y1 > 3 * ROW_GAP && Math.abs(x2 - x1) < 40 ? 110 : 0;
  return `M${x1} ${y1}C${x1 + bow} ${y1 + bend} ${x2 + bow} ${y2 - bend} ${x2} ${y2}`;
}

function drawInside(box, parent) {
  for (const node of box.children) Object.assign(node, { left: box.left + node.x, top: box.top + node.y });
  const mode = byId("edges").value;
  for (const link of box.links.values()) {
    const flags = { implied: mode === "omitted" || !link.reduced, critical: link.critical };
    const shown = mode === "full" || link[mode] || (mode === "reduced" && link.critical);
    if (shown) shape(parent, "path", { d: curve(link.from, link.to), class: classes(flags) });
  }
  for (const node of box.children) {
    const group = shape(parent, "g", { class: classes({
      open: node.open, folded: node.children && !node.open, critical: node.critical, collective: node.collective,
      chosen: node === chosen, match: !node.open && matches.has(node), [PHASE_COLOURS[node.name] ?? "c7"]: box === root,
    }) });
    const frame = shape(group, "rect", { x: node.left, y: node.top, width: node.width, height: node.height, rx: 6 });
    nodeOf.set(frame, node);
    shape(frame, "title", {}, node.children ? `${node.name}\n${detail(node)}` : `${node.name}\n${node.signature}`);
    const mark = !node.children ? "" : node.open ? "− " : "+ ";
    shape(group, "text", { x: node.left + 8, y: node.top + 16 }, mark + node.label);
    if (node.open) drawInside(node, group);
    else if (node.children) shape(group, "text", { x: node.left + 8, y: node.top + 30, class: "detail" }, detail(node));
  }
}

function draw() {
  layOut(root);
  scene.replaceChildren();
  drawInside(Object.assign(root, { left: 0, top: 0 }), scene);
  if (!chosen || visible(chosen) !== chosen) return;
  const ends = neighbours => new Set(neighbours.map(({ task }) => visible(task)));
  for (const from of ends(chosen.preds)) shape(scene, "path", { d: curve(from, chosen), class: "own" });
  for (const to of ends(chosen.succs)) shape(scene, "path", { d: curve(chosen, to), class: "own" });
}

function setView(x, y, zoom = view.zoom) {
  Object.assign(view, { x, y, zoom });
  scene.setAttribute("transform", `translate(${x} ${y}) scale(${zoom})`);
}

function fit(minZoom = 0) {
  const zoom = Math.max(minZoom, Math.min(1.2, canvas.clientWidth / root.width, canvas.clientHeight / root.height));
  setView(Math.max(0, (canvas.clientWidth - zoom * root.width) / 2), 0, zoom);
}

// Opens a box, and also its child box if it has only one.
function unfold(box) {
  box.open = true;
  const boxes = box.children.filter(child => child.children && !child.bundle);
  if (boxes.length === 1) unfold(boxes[0]);
}

function toggle(box) {
  const { left, top } = box;
  if (box.open) box.open = false;
  else unfold(box);
  draw();
  setView(view.x + (left - box.left) * view.zoom, view.y + (top - box.top) * view.zoom);
}

function list(parent, title, entries) {
  if (entries.length) write(parent, "h3", title);
  for (const { task, note } of entries.slice(0, MAX_LISTED)) {
    const link = write(parent, "a", `${task.id} ${task.label} `);
    write(link, "small", `${(task.scope.at(-1) ?? "").split(".").slice(-4).join(".")} · ${note ?? milliseconds(task.us)}`);
    link.addEventListener("click", () => reveal(task));
  }
  if (entries.length > MAX_LISTED) write(parent, "small", `and ${entries.length - MAX_LISTED} more`);
}

function choose(task) {
  chosen = task;
  const panel = byId("panel"), noted = edge => ({ ...edge, note: edge.kind + (edge.reduced ? "" : ", implied") });
  panel.replaceChildren();
  write(panel, "h3", `${task.id} ${task.name}, ${milliseconds(task.us)}`);
  write(panel, "code", task.signature);
  write(panel, "p", ancestry(task.parent).map(box => box.label).join(" › ")).className = "soft";
  list(panel, "Needs", task.preds.map(noted));
  list(panel, "Feeds", task.succs.map(noted));
  draw();
}

function reveal(task) {
  for (const box of ancestry(task).slice(0, -1)) box.open = true;
  choose(task);
  const zoom = Math.max(view.zoom, 0.9);
  setView(canvas.clientWidth / 2 - zoom * (task.left + task.width / 2), canvas.clientHeight / 2 - zoom * task.top, zoom);
}

function search() {
  const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const textOf = task => (task.text ??= [task.name, task.signature, ...task.scope].join(" ").toLowerCase());
  const found = words.length ? tasks.filter(task => words.every(word => textOf(task).includes(word))) : [];
  matches = new Set(found.flatMap(ancestry));
  byId("panel").replaceChildren();
  if (words.length && !found.length) write(byId("panel"), "h3", "Nothing matches");
  list(byId("panel"), `${found.length} found`, found.map(task => ({ task })));
  draw();
  return found;
}

const boxesIn = box => box.children.flatMap(child => (child.children ? [child, ...boxesIn(child)] : []));
const onPress = (id, action) => byId(id).addEventListener("click", () => (action(), draw(), fit(READABLE_ZOOM)));
onPress("fold", () => boxesIn(root).forEach(box => (box.open = false)));
onPress("deeper", () => boxesIn(root).filter(box => visible(box) === box).forEach(unfold));
byId("fit").addEventListener("click", () => fit());
byId("edges").addEventListener("change", draw);
byId("critical").addEventListener("change", event => canvas.classList.toggle("marked", event.target.checked));
byId("search").addEventListener("input", search);
byId("search").addEventListener("keydown", event => {
  const found = event.key === "Enter" ? search() : [];
  if (found.length) reveal(found[(found.indexOf(chosen) + 1) % found.length]);
});

canvas.addEventListener("wheel", event => {
  event.preventDefault();
  const zoom = Math.min(3, Math.max(0.01, view.zoom * Math.exp(-event.deltaY / 500))), ratio = zoom / view.zoom;
  const frame = canvas.getBoundingClientRect(), x = event.clientX - frame.left, y = event.clientY - frame.top;
  setView(x - (x - view.x) * ratio, y - (y - view.y) * ratio, zoom);
}, { passive: false });

let press = null;
canvas.addEventListener("pointerdown", event => {
  press = { x: event.clientX, y: event.clientY, from: { ...view }, node: nodeOf.get(event.target) };
  canvas.setPointerCapture(event.pointerId);
});
canvas.addEventListener("pointermove", event => {
  if (!press) return;
  const dx = event.clientX - press.x, dy = event.clientY - press.y;
  if (Math.hypot(dx, dy) > 4) press.node = null; // a drag, not a click
  if (!press.node) setView(press.from.x + dx, press.from.y + dy);
});
canvas.addEventListener("pointerup", () => {
  if (press?.node) (press.node.children ? toggle : choose)(press.node);
  press = null;
});

const costliest = DATA.critical.map(id => ({ task: tasks[id] })).sort((a, b) => b.task.us - a.task.us);
list(byId("lists"), "Longest on the critical path", costliest.slice(0, 6));
list(byId("lists"), "Collectives", DATA.collectives.map(id => ({ task: tasks[id] })));
for (const name of ["forward", "backward"]) {
  const phase = root.children.findLast(box => box.name === name);
  if (phase) unfold(phase);
}
draw();
fit(READABLE_ZOOM);
