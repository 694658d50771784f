// Sorting, filtering and arrow keys for one tree. The tree reads and folds without this script.
(() => {
  const root = document.currentScript?.parentElement;
  const top = root?.querySelector(".nbtime-rows");
  if (!top || root.querySelector(".nbtime-tools")) return;

  const rowOf = (item) => (item.matches("details") ? item.firstElementChild : item);
  const childrenOf = (item) => (item.matches("details") ? [...item.lastElementChild.children] : []);
  const nameOf = (item) => rowOf(item).querySelector(".nbtime-name").textContent;
  const folds = [...top.querySelectorAll("details")];
  const lists = [top, ...folds.map((fold) => fold.lastElementChild)];
  const firstOrder = new Map(lists.map((list) => [list, [...list.children]]));
  const firstOpen = new Map(folds.map((fold) => [fold, fold.open]));

  function sortKey(item, column) {
    if (column < 0) return nameOf(item);
    const number = rowOf(item).dataset.sort.split(",")[column];
    if (number) return Number(number);
    const text = rowOf(item).querySelector(".nbtime-cells").children[column + 1].textContent.trim();
    return text && text !== "–" ? text : null;
  }

  // direction: -1 falling, 1 rising, 0 the model's own order. Unknown values come last.
  function sort(column, direction) {
    const words = new Intl.Collator(undefined, { numeric: true });
    for (const [list, items] of firstOrder) {
      const keyed = items.map((item) => [sortKey(item, column), item]);
      if (direction) {
        keyed.sort(([a], [b]) => {
          if (a === null || b === null) return (a === null) - (b === null);
          return direction * (typeof a === "number" ? a - b : words.compare(a, b));
        });
      }
      for (const [, item] of keyed) list.append(item);
    }
  }

  function filter(item, query, underMatch) {
    const matches = `${rowOf(item).title} ${nameOf(item)}`.toLowerCase().includes(query);
    const inside = childrenOf(item).map((child) => filter(child, query, underMatch || matches));
    const holdsMatch = inside.includes(true);
    item.hidden = !(matches || holdsMatch || underMatch);
    if (inside.length) item.open = query ? holdsMatch && !matches : firstOpen.get(item);
    return matches || holdsMatch;
  }

  const head = root.querySelector(".nbtime-head");
  const titles = [head.querySelector(".nbtime-name"), ...head.querySelector(".nbtime-cells").children];
  titles.forEach((title, position) => {
    Object.assign(title, { tabIndex: 0, title: "Sort by this column" });
    title.setAttribute("role", "button");
    title.onclick = () => {
      const first = position ? -1 : 1;
      const now = Number(title.dataset.order ?? 0);
      const next = now === 0 ? first : now === first ? -first : 0;
      for (const other of titles) delete other.dataset.order;
      if (next) title.dataset.order = next;
      sort(position - 1, next);
    };
  });

  const make = (tag, properties) => Object.assign(document.createElement(tag), properties);
  const tools = make("div", { className: "nbtime-tools" });
  const search = make("input", { type: "search", placeholder: "Filter by name or type" });
  const status = make("span", { role: "status" });
  search.setAttribute("aria-label", "Filter modules by name or type");
  search.oninput = () => {
    const query = search.value.trim().toLowerCase();
    const found = [...top.children].map((item) => filter(item, query, false)).includes(true);
    status.textContent = found ? "" : "No module matches.";
  };
  const opener = (textContent, isOpen) =>
    make("button", { textContent, onclick: () => folds.forEach((f) => (f.open = isOpen(f))) });
  tools.append(search, opener("Open all", () => true), opener("Hot path", (f) => firstOpen.get(f)), status);
  root.prepend(tools);

  // JupyterLab leaves keys alone inside an element with this attribute.
  root.setAttribute("data-lm-suppress-shortcuts", "true");
  root.addEventListener("keydown", (event) => {
    const { key, target } = event;
    if (target.matches("[role=button]") && (key === "Enter" || key === " ")) {
      target.click();
    } else if (target.matches("summary") && (key === "ArrowLeft" || key === "ArrowRight")) {
      target.parentElement.open = key === "ArrowRight";
    } else if (target.matches("summary") && (key === "ArrowUp" || key === "ArrowDown")) {
      const shown = folds
        .filter((fold) => !fold.closest("[hidden]") && !fold.parentElement.closest("details:not([open])"))
        .sort((a, b) => (a.compareDocumentPosition(b) & Node.DOCUMENT_POSITION_FOLLOWING ? -1 : 1));
      const step = key === "ArrowDown" ? 1 : -1;
      shown[shown.indexOf(target.parentElement) + step]?.firstElementChild.focus();
    } else {
      return;
    }
    event.preventDefault();
    event.stopPropagation();
  });
})();
