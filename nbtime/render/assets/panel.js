// A panel's view is replaced at each move. The new one takes over the old one's folds and order.
(() => {
  const MAX_REMEMBERED = 16;
  const views = (window.nbtimeViews ??= new Map());

  function foldsByName(view) {
    const counts = new Map();
    return new Map([...view.querySelectorAll("details")].map((fold) => {
      const name = fold.firstElementChild.title || fold.firstElementChild.textContent;
      counts.set(name, (counts.get(name) ?? 0) + 1);
      return [`${counts.get(name)} ${name}`, fold];
    }));
  }

  function takeOverTools(tree, old) {
    const sorted = old.querySelector("[data-order]");
    const title = [...tree.querySelectorAll(".nbtime-head [role=button]")].find(
      (one) => one.textContent.trim() === sorted?.textContent.trim(),
    );
    for (let clicks = 0; title && clicks < 2 && title.dataset.order !== sorted.dataset.order; clicks++) title.click();
    const search = tree.querySelector("input");
    if (search && (search.value = old.querySelector("input")?.value ?? "")) search.oninput();
    tree.querySelector(".nbtime-scroller").scrollLeft = old.scrolled ?? 0;
  }

  for (const view of (document.currentScript?.getRootNode() ?? document).querySelectorAll("[data-nbtime-view]")) {
    if (view.isTakenOver) continue;
    view.isTakenOver = true;
    const name = view.dataset.nbtimeView, old = views.get(name);
    const trees = [...view.querySelectorAll(".nbtime-tree")];
    // An element that has left the page has forgotten how far it was scrolled.
    for (const tree of trees) tree.addEventListener("scroll", (e) => (tree.scrolled = e.target.scrollLeft), true);
    const oldTrees = old?.querySelectorAll(".nbtime-tree") ?? [];
    // A point that failed has no tree, and must not make the next one start afresh.
    if (trees.length || !oldTrees.length) {
      views.delete(name);
      views.set(name, view);
    }
    if (views.size > MAX_REMEMBERED) views.delete(views.keys().next().value);
    if (!old) continue;
    const before = foldsByName(old);
    for (const [key, fold] of foldsByName(view)) {
      if (before.has(key)) fold.open = before.get(key).unfiltered ?? before.get(key).open;
    }
    trees.forEach((tree, position) => oldTrees[position] && takeOverTools(tree, oldTrees[position]));
  }
})();
