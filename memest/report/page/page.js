"use strict";
// Names from the model are only ever read and written as text here, never as markup.

function showTips() {
  const tip = document.getElementById("tip");
  for (const title of document.querySelectorAll(".hover > title")) {
    const strip = title.parentNode;
    const text = title.textContent;
    title.remove();
    strip.setAttribute("aria-label", text);
    strip.addEventListener("pointermove", (event) => {
      tip.textContent = text;
      tip.hidden = false;
      const left = event.clientX < innerWidth / 2 ? event.clientX + 16 : event.clientX - 16 - tip.offsetWidth;
      tip.style.left = `${Math.max(0, left)}px`;
      tip.style.top = `${Math.min(event.clientY + 12, innerHeight - tip.offsetHeight - 4)}px`;
    });
    strip.addEventListener("pointerleave", () => (tip.hidden = true));
  }
}

function runTable() {
  const ROWS_AT_A_GLANCE = 40;
  const body = document.querySelector("#layers tbody");
  const headings = [...document.querySelectorAll("#layers th")];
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
    }),
  );
  for (const node of nodes.filter((node) => node.children.length)) {
    node.row.addEventListener("click", () => {
      node.open = !node.open;
      draw();
    });
  }
  fold.addEventListener("change", draw);
  fold.closest(".controls").hidden = layers.length === nodes.length;
  fold.checked = layers.length > ROWS_AT_A_GLANCE;
  draw();
}

showTips();
runTable();
