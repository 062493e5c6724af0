// Builds the tree of boxes and lays it out. A box is one call of a scope or module: a contiguous range of operators,
// so the edges between siblings all point forwards, and each open box can be laid out by itself.
const MAX_RUN = 6, BUNDLE_SIZE = 40, MAX_ROW_WIDTH = 760;
const CHARACTER_WIDTH = 7, GAP = 12, ROW_GAP = 22, PADDING = 12, TITLE_HEIGHT = 30;

const critical = new Set(DATA.critical), collectives = new Set(DATA.collectives);
const nextCritical = new Map(DATA.critical.map((id, place) => [id, DATA.critical[place + 1]]));
const tasks = DATA.tasks.map(([op, signature, us, scope], id) => ({
  id, us, name: DATA.words[op], signature: DATA.words[signature], scope: scope.map(word => DATA.words[word]),
  count: 1, critical: critical.has(id), collective: collectives.has(id), preds: [], succs: [],
}));
const root = { name: "", children: [], open: true };

function buildTree() {
  for (const task of tasks) {
    let box = root;
    for (const name of task.scope) {
      const last = box.children.at(-1);
      if (!last?.children || last.name !== name) box.children.push({ name, children: [] });
      box = box.children.at(-1);
    }
    box.children.push(task);
  }
  complete(root);
}

// Groups a long run of operators outside any module, such as an optimiser's, into foldable bundles.
function bundled(children) {
  const bundle = run => ({ name: `operators ${run[0].id}–${run.at(-1).id}`, children: run, bundle: true });
  const runs = [];
  for (const child of children) {
    if (runs.length && !child.children && !runs.at(-1)[0].children) runs.at(-1).push(child);
    else runs.push([child]);
  }
  if (runs.length > 1) return runs.flatMap(run => (run.length > MAX_RUN ? [bundle(run)] : run));
  if (children.length <= BUNDLE_SIZE) return children;
  const parts = Math.ceil(children.length / BUNDLE_SIZE);
  return Array.from({ length: parts }, (_, part) => bundle(children.slice(part * BUNDLE_SIZE, (part + 1) * BUNDLE_SIZE)));
}

function complete(box) {
  Object.assign(box, { children: bundled(box.children), links: new Map(), us: 0, count: 0 });
  box.children.forEach((child, place) => {
    const inner = child.name.startsWith(`${box.name}.`) ? child.name.slice(box.name.length + 1) : child.name;
    Object.assign(child, { parent: box, place, label: child.children ? inner : child.name.replace(/^aten\./, "") });
    if (child.children) complete(child);
    box.us += child.us;
    box.count += child.count;
    box.critical ||= child.critical;
  });
}

const ancestry = node => (node.parent ? [...ancestry(node.parent), node] : []);

// An edge is drawn between the two sibling boxes that contain its ends.
function linkSiblings() {
  const paths = tasks.map(ancestry);
  for (const [pred, succ, reduced, kind] of DATA.edges) {
    tasks[succ].preds.push({ task: tasks[pred], kind: DATA.words[kind], reduced });
    tasks[pred].succs.push({ task: tasks[succ], kind: DATA.words[kind], reduced });
    const depth = paths[pred].findIndex((box, place) => box !== paths[succ][place]);
    const from = paths[pred][depth], to = paths[succ][depth], key = `${from.place} ${to.place}`;
    if (!from.parent.links.has(key)) from.parent.links.set(key, { from, to });
    const link = from.parent.links.get(key);
    link[reduced ? "reduced" : "omitted"] = true;
    link.critical ||= nextCritical.get(pred) === succ;
  }
}

// Transitive reduction between boxes: a link is redundant if a longer chain of boxes joins its ends.
function reduceLinks(box) {
  const reached = box.children.map(() => 0n);
  for (const link of [...box.links.values()].sort((a, b) => a.to.place - b.to.place || b.from.place - a.from.place)) {
    const bit = 1n << BigInt(link.from.place);
    if (reached[link.to.place] & bit) Object.assign(link, { reduced: false, omitted: true });
    reached[link.to.place] |= reached[link.from.place] | bit;
  }
  box.children.filter(child => child.children).forEach(reduceLinks);
}

// Places each child below all its predecessors, and then as close as possible to its successors.
function rowsOf(box) {
  const links = [...box.links.values()].sort((a, b) => a.to.place - b.to.place);
  const level = box.children.map(() => 0), latest = box.children.map(() => Infinity);
  for (const { from, to } of links) level[to.place] = Math.max(level[to.place], level[from.place] + 1);
  for (const { from, to } of links.sort((a, b) => b.from.place - a.from.place)) {
    level[from.place] = latest[from.place] = Math.min(latest[from.place], level[to.place] - 1);
  }
  const levels = [];
  for (const child of box.children) (levels[level[child.place]] ??= []).push(child);
  return levels.flatMap(children => {
    const rows = [[]];
    for (const child of children) {
      if (rows.at(-1).length && rowWidth([...rows.at(-1), child]) > MAX_ROW_WIDTH) rows.push([]);
      rows.at(-1).push(child);
    }
    return rows;
  });
}

const rowWidth = row => row.reduce((sum, node) => sum + node.width + GAP, -GAP);
const milliseconds = us => `${(us / 1000).toFixed(us < 10000 ? 2 : 0)} ms`;
const detail = box => `${box.count} op${box.count === 1 ? "" : "s"} · ${milliseconds(box.us)}`;

// Sizes a node, and places its children within it. Phases go left to right; everything else top to bottom.
function layOut(node) {
  const characters = node.children ? Math.max((node.label ?? "").length + 2, detail(node).length * 0.87) : node.label.length;
  Object.assign(node, { width: characters * CHARACTER_WIDTH + 16, height: node.children ? 38 : 24 });
  if (!node.open) return;
  node.children.forEach(layOut);
  const rows = node === root ? [node.children] : rowsOf(node), gap = node === root ? 3 * GAP : GAP;
  const span = row => rowWidth(row) + (gap - GAP) * (row.length - 1);
  node.width = rows.reduce((widest, row) => Math.max(widest, span(row) + 2 * PADDING), node.width);
  let y = TITLE_HEIGHT;
  for (const row of rows) {
    let x = (node.width - span(row)) / 2;
    for (const child of row) {
      Object.assign(child, { x, y });
      x += child.width + gap;
    }
    y += row.reduce((tallest, child) => Math.max(tallest, child.height), 0) + ROW_GAP;
  }
  node.height = y - ROW_GAP + PADDING;
}

buildTree();
linkSiblings();
reduceLinks(root);
