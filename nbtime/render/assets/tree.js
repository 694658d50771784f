// Sorting, filtering and arrow keys for trees. A tree reads and folds without this script.
(() => {
  const rowOf = (item) => (item.matches("details") ? item.firstElementChild : item);
  const childrenOf = (item) => (item.matches("details") ? [...item.lastElementChild.children] : []);
  const nameOf = (item) => rowOf(item).querySelector(".nbtime-name").textContent.trim();
  const cellsOf = (row) => row.querySelectorAll(":scope > .nbtime-cells > span");
  const make = (tag, properties) => Object.assign(document.createElement(tag), properties);

  function sortKey(item, column) {
    if (column < 0) return nameOf(item);
    const number = rowOf(item).dataset.sort.split(",")[column];
    if (number) return Number(number);
    const text = cellsOf(rowOf(item))[column].textContent.trim();
    return text && text !== "–" ? text : null;
  }

  // direction: -1 falling, 1 rising, 0 the model's own order. Unknown values come last.
  function sort(firstOrder, column, direction) {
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

  function addSorting(root, lists) {
    const firstOrder = new Map(lists.map((list) => [list, [...list.children]]));
    const head = root.querySelector(".nbtime-head");
    const titles = [head.querySelector(".nbtime-name"), ...cellsOf(head)];
    titles.forEach((title, position) => {
      Object.assign(title, { tabIndex: 0, title: `${title.title} Click to sort.` });
      title.setAttribute("role", "button");
      title.onclick = () => {
        const first = position ? -1 : 1;
        const now = Number(title.dataset.order ?? 0);
        const next = now === 0 ? first : now === first ? -first : 0;
        for (const other of titles) delete other.dataset.order;
        if (next) title.dataset.order = next;
        sort(firstOrder, position - 1, next);
      };
    });
  }

  // A title holds the whole path and type. What a row has from its parent's path is no match.
  function isMatch(item, query, parentPath) {
    const { title } = rowOf(item);
    const own = title.startsWith(parentPath) && !query.includes(".") ? title.slice(parentPath.length) : title;
    return `${own} ${nameOf(item)}`.toLowerCase().includes(query);
  }

  function filter(item, query, parentPath = "", underMatch = false) {
    const matches = isMatch(item, query, parentPath);
    const path = rowOf(item).title.split(" · ")[0] || parentPath;
    const inside = childrenOf(item).map((child) => filter(child, query, path, underMatch || matches));
    const holdsMatch = inside.includes(true);
    item.hidden = !(matches || holdsMatch || underMatch);
    if (inside.length) {
      item.unfiltered ??= item.open;
      item.open = query ? holdsMatch : item.unfiltered;
      if (!query) delete item.unfiltered;
    }
    return matches || holdsMatch;
  }

  function addTools(root, top, folds) {
    const search = make("input", { type: "search", placeholder: "Filter by name or type" });
    const status = make("span", { role: "status" });
    search.setAttribute("aria-label", "Filter modules by name or type");
    search.oninput = () => {
      const query = search.value.trim().toLowerCase();
      const found = [...top.children].map((item) => filter(item, query)).includes(true);
      const among = root.querySelector(".nbtime-left-out") ? " among those listed" : "";
      status.textContent = found ? "" : `No module matches${among}.`;
    };
    const firstOpen = new Set(folds.filter((fold) => fold.open));
    const opener = (textContent, title, isOpen) => make("button", { textContent, title, onclick: () => open(isOpen) });
    function open(isOpen) {
      search.value = "";
      search.oninput();
      for (const fold of folds) fold.open = isOpen(fold);
    }
    const tools = make("div", { className: "nbtime-tools" });
    tools.append(
      search,
      opener("Open all", "Show every row", () => true),
      opener("Hot path", "Show only the way to the costliest rows", (fold) => firstOpen.has(fold)),
      ...root.querySelectorAll(".nbtime-key"),
      status,
    );
    root.prepend(tools);
  }

  function step(summary, by) {
    const shown = [...summary.closest(".nbtime-rows").querySelectorAll("details")].filter(
      (fold) => !fold.closest("[hidden]") && !fold.parentElement.closest(".nbtime-rows details:not([open])"),
    );
    shown[shown.indexOf(summary.parentElement) + by]?.firstElementChild.focus();
  }

  // A tree takes the keys that it has a use for, before the notebook can. It leaves all others.
  function onKey(event) {
    const { key } = event, [target] = event.composedPath();
    if (!target.closest?.(".nbtime-tree, .nbtime-outline") || event.ctrlKey || event.metaKey || event.altKey) return;
    if (target.matches("input") && (key === "Escape" || (key === "Enter" && event.shiftKey))) {
      // The notebook's shortcuts are off while a text box has the focus.
      target.closest(".nbtime-tree").querySelector(".nbtime-head [role=button]").focus();
      event.stopPropagation();
      document.activeElement.dispatchEvent(new KeyboardEvent("keydown", event));
      return;
    }
    if (target.matches("input")) return event.stopPropagation();
    if (event.shiftKey) return;
    if (target.matches("summary, button, [role=button]") && (key === "Enter" || key === " ")) {
      target.click();
    } else if (target.matches("summary") && (key === "ArrowLeft" || key === "ArrowRight")) {
      target.parentElement.open = key === "ArrowRight";
    } else if (target.matches(".nbtime-rows summary") && (key === "ArrowUp" || key === "ArrowDown")) {
      step(target, key === "ArrowDown" ? 1 : -1);
    } else {
      return;
    }
    event.preventDefault();
    event.stopPropagation();
  }
  window.removeEventListener("keydown", window.nbtimeOnKey, true);
  window.addEventListener("keydown", (window.nbtimeOnKey = onKey), true);

  // VS Code runs a script away from its output, so every tree that has no controls yet is taken.
  for (const root of (document.currentScript?.getRootNode() ?? document).querySelectorAll(".nbtime-tree")) {
    const top = root.querySelector(".nbtime-scroller .nbtime-rows");
    if (!top?.querySelector("[data-sort]") || root.querySelector(".nbtime-tools")) continue;
    const folds = [...top.querySelectorAll("details")];
    addSorting(root, [top, ...folds.map((fold) => fold.lastElementChild)]);
    addTools(root, top, folds);
  }
})();
