"use strict";
// Names from the model are only ever read and written as text here, never as markup.

// A pointer, a finger or the arrow keys choose a strip of the chart, and the readout below it describes that strip.
function runChart(chart) {
  const SNAP = 5; // pixels within which the pointer finds the marked strip, however thin that is
  const readout = chart.nextElementSibling;
  const strips = [...chart.querySelectorAll(".strip")];
  const texts = strips.map((strip) => strip.textContent.split("\n"));
  const marked = Number(chart.dataset.chosen);
  let chosen = marked;

  function choose(index, highlight = true) {
    strips[chosen].classList.remove("chosen");
    chosen = Math.max(0, Math.min(index, strips.length - 1));
    strips[chosen].classList.toggle("chosen", highlight);
    const span = (textContent) => Object.assign(document.createElement("span"), { textContent });
    readout.replaceChildren(...texts[chosen].map(span));
    chart.setAttribute("aria-valuenow", chosen);
    chart.setAttribute("aria-valuetext", texts[chosen].join(", "));
  }

  function point({ clientX }) {
    const { left, right } = strips[marked].getBoundingClientRect();
    if (Math.abs(clientX - (left + right) / 2) <= SNAP) return choose(marked);
    const frame = chart.firstElementChild.getBoundingClientRect();
    const percent = (100 * (clientX - frame.left)) / frame.width;
    choose(strips.findLastIndex((strip) => parseFloat(strip.getAttribute("x")) <= percent));
  }

  function press(event) {
    const leap = Math.ceil(strips.length / 10);
    const moves = { ArrowLeft: -1, ArrowRight: 1, PageUp: -leap, PageDown: leap, Home: -Infinity, End: Infinity };
    if (event.altKey || event.metaKey || !(event.key in moves || event.key === "Escape")) return;
    event.preventDefault();
    choose(event.key === "Escape" ? marked : chosen + moves[event.key]);
  }

  for (const strip of strips) strip.replaceChildren(); // the readout replaces the browser's slow tooltip
  chart.tabIndex = 0;
  chart.setAttribute("role", "slider");
  chart.setAttribute("aria-valuemin", 0);
  chart.setAttribute("aria-valuemax", strips.length - 1);
  chart.addEventListener("pointerdown", point);
  chart.addEventListener("pointermove", point);
  chart.addEventListener("pointerleave", (event) => event.pointerType === "mouse" && choose(marked, false));
  chart.addEventListener("focus", () => choose(chosen));
  chart.addEventListener("keydown", press);
  choose(marked, false);
}

function runTable(table) {
  const ROWS_AT_A_GLANCE = 40;
  const body = table.tBodies[0];
  const headings = [...table.querySelectorAll("th")];
  const fold = document.getElementById("fold");
  const root = { children: [] };
  const nodes = [...body.rows].map((row) => ({ row, children: [], open: row.classList.contains("open") }));
  for (const node of nodes) (nodes[node.row.dataset.parent] ?? root).children.push(node);
  const layers = nodes.filter((node) => !node.children.length);
  const collator = new Intl.Collator("en", { numeric: true });
  let column = -1; // running order
  let direction = 1;

  function compare({ row: a }, { row: b }) {
    const order = a.dataset.order - b.dataset.order;
    if (column < 0) return order;
    const [x, y] = [a.cells[column], b.cells[column]];
    const gap = x.dataset.bytes ? x.dataset.bytes - y.dataset.bytes : collator.compare(x.textContent, y.textContent);
    return direction * gap || order;
  }

  function rowsOf(siblings, level) {
    return [...siblings].sort(compare).flatMap(({ row, children, open }) => {
      row.hidden = false;
      row.style.setProperty("--level", level);
      row.querySelector("button")?.setAttribute("aria-expanded", open);
      return [row, ...(open ? rowsOf(children, level + 1) : [])];
    });
  }

  function draw() {
    const focused = document.activeElement;
    const rows = document.createDocumentFragment();
    for (const row of rowsOf(fold.checked ? root.children : layers, 0)) rows.append(row);
    body.replaceChildren(rows);
    focused.focus({ preventScroll: true });
  }

  // A click sorts, the next reverses, and the third goes back to running order.
  headings.forEach((heading, index) =>
    heading.addEventListener("click", () => {
      const first = heading.classList.contains("r") ? -1 : 1;
      [column, direction] = column !== index ? [index, first] : direction === first ? [index, -first] : [-1, 1];
      for (const other of headings) other.removeAttribute("aria-sort");
      if (column >= 0) heading.setAttribute("aria-sort", direction > 0 ? "ascending" : "descending");
      draw();
      if (table.getBoundingClientRect().top < 0) table.scrollIntoView(); // the rows that now come first
    }),
  );
  for (const node of nodes.filter((node) => node.children.length)) {
    node.row.addEventListener("click", () => {
      node.open = !node.open;
      draw();
    });
  }
  fold.addEventListener("change", draw);
  addEventListener("pageshow", draw); // after Back, a browser may restore the box without a change event
  for (const control of document.querySelectorAll(".controls")) control.hidden = false;
  fold.parentNode.hidden = layers.length === nodes.length;
  fold.checked = layers.length > ROWS_AT_A_GLANCE;
  draw();
}

document.querySelectorAll(".chart").forEach(runChart);
document.querySelectorAll("#layers table").forEach(runTable);
