// A sweep's controls, hovering and legend, with no kernel. Without this script, every slice is a fold.
(() => {
  const HOVER_PIXELS = 24;
  const root = document.currentScript?.getRootNode() ?? document;
  const make = (tag, properties, style = "") => {
    const element = Object.assign(document.createElement(tag), properties);
    element.style.cssText = style;
    return element;
  };
  // Positions are in percent of the picture.
  const placed = ([left, top, width, height]) =>
    `position:absolute;left:${left}%;top:${top}%;width:${width}%;height:${height}%;`;
  const sweepOf = (element) => element.closest("section, .nbtime");

  // Under live controls the hidden names are in a text widget, so that Save view knows them.
  const hiddenField = (plot) => plot.closest(".nbtime-panel")?.querySelector(".nbtime-hidden input");
  const hiddenIn = (plot) => new Set(JSON.parse(hiddenField(plot)?.value || sweepOf(plot).hiddenSeries || "[]"));

  function toggle(plot, name) {
    const hidden = hiddenIn(plot), field = hiddenField(plot);
    if (!hidden.delete(name)) hidden.add(name);
    sweepOf(plot).hiddenSeries = JSON.stringify([...hidden]);
    if (field) {
      field.value = sweepOf(plot).hiddenSeries;
      field.dispatchEvent(new Event("input", { bubbles: true }));
    }
    for (const other of sweepOf(plot).querySelectorAll("[data-plot]")) other.showSeries?.();
  }

  function addLegend(plot, { series, shared }, axes) {
    const image = plot.querySelector("img"), whole = image.src;
    const buttons = series.map(({ name, legend }) => {
      const style = placed(legend) + "border:0;padding:0;background-color:transparent;cursor:pointer";
      const button = make("button", { title: `Show or hide ${name}`, onclick: () => toggle(plot, name) }, style);
      button.className = "nbtime-legend";
      button.setAttribute("aria-label", name);
      return plot.appendChild(button);
    });
    plot.showSeries = () => {
      const hidden = hiddenIn(plot), shown = series.filter(({ name }) => !hidden.has(name));
      const isWhole = shown.length === series.length;
      const layers = [...shown.map(({ layer }) => layer), shared].filter(Boolean);
      image.src = isWhole ? whole : axes;
      image.style.background = isWhole ? "" : layers.map((layer) => `url(${layer}) 0 0/100% 100%`).join();
      series.forEach(({ name }, i) => buttons[i].setAttribute("aria-pressed", !hidden.has(name)));
    };
    plot.showSeries();
  }

  function addHovering(plot, series) {
    const tip = make("div", { className: "nbtime-tip", hidden: true });
    const ring = make("div", { className: "nbtime-ring", hidden: true });
    tip.setAttribute("role", "tooltip");
    plot.append(ring, tip);
    plot.onpointerleave = () => (tip.hidden = ring.hidden = true);
    plot.onpointermove = plot.onpointerdown = ({ clientX, clientY }) => {
      const box = plot.getBoundingClientRect(), hidden = hiddenIn(plot);
      const distance = ([x, y]) =>
        Math.hypot(box.left + (x * box.width) / 100 - clientX, box.top + (y * box.height) / 100 - clientY);
      const points = series.flatMap(({ name, points }) => (hidden.has(name) ? [] : points));
      const [nearest] = points.sort((a, b) => distance(a) - distance(b));
      tip.hidden = ring.hidden = !nearest || distance(nearest) > HOVER_PIXELS;
      if (tip.hidden) return;
      const [x, y] = nearest;
      // Points that cover one another are all listed.
      const together = points.filter(([ox, oy]) => Math.abs(ox - x) < 0.5 && Math.abs(oy - y) < 1);
      tip.textContent = together.map(([, , text]) => text).join("\n");
      ring.style.cssText = `left:${x}%;top:${y}%`;
      tip.style.cssText = `left:${x}%;top:${y}%;transform:translate(-${x}%,${y < 30 ? "12px" : "calc(-100% - 12px)"})`;
    };
  }

  function addMark(plot, { marks, at }) {
    const bands = plot.appendChild(make("div", {}));
    plot.mark = (label) => {
      const boxes = Object.hasOwn(marks, label) ? marks[label] : [];
      bands.replaceChildren(...boxes.map((box) => make("div", { className: "nbtime-mark" }, placed(box))));
    };
    plot.mark(at);
  }

  function control({ name, labels, is_numeric }, label, onChange) {
    const input = is_numeric ? make("input", { type: "range", max: labels.length - 1 }) : make("select", {});
    const readout = make("span", {});
    if (!is_numeric) input.append(...labels.map((text, value) => make("option", { text, value })));
    input.setAttribute("aria-label", name);
    input.oninput = onChange;
    const element = make("label", {});
    element.append(name, input, readout);
    const set = (text) => labels.includes(text) && (input.value = labels.indexOf(text));
    set(label);
    const read = () => {
      if (is_numeric) input.setAttribute("aria-valuetext", (readout.textContent = labels[input.value]));
      return labels[input.value];
    };
    return { element, read, set };
  }

  function addControls(choice) {
    const { axes, isSize } = JSON.parse(choice.dataset.choice);
    const options = [...choice.children], sweep = sweepOf(choice);
    const missing = make("div", { textContent: "Not measured." });
    const first = JSON.parse(options.find((option) => option.open).dataset.labels);
    const show = () => {
      const labels = controls.map(({ read }) => read());
      for (const option of options) {
        const isChosen = JSON.parse(option.dataset.labels).every((label, i) => label === labels[i]);
        option.open = isChosen;
        option.style.display = isChosen ? "" : "none";
        option.firstElementChild.style.display = "none";
      }
      missing.hidden = options.some((option) => option.open);
      if (isSize) choice.parentElement.querySelector(":scope > [data-plot]")?.mark(labels[0]);
      return labels;
    };
    choice.follow = (label) => controls[0].set(label) !== false && show();
    const onChange = () => {
      const [label] = show();
      // The other slices keep the same size.
      if (isSize) for (const other of sweep.querySelectorAll("[data-choice]")) other.isSize && other.follow(label);
    };
    const controls = axes.map((axis, i) => control(axis, first[i], onChange));
    const bar = make("div", { className: "nbtime-controls" });
    bar.append(...controls.map(({ element }) => element));
    choice.isSize = isSize;
    choice.prepend(bar);
    choice.append(missing);
    show();
  }

  let axes; // Slices share one picture of their empty axes, which only the first one holds.
  for (const plot of root.querySelectorAll("[data-plot]")) {
    if (plot.mark) continue;
    const data = JSON.parse(plot.dataset.plot);
    axes = data.axes ?? axes;
    addMark(plot, data);
    addHovering(plot, data.series);
    if (data.series.some(({ layer }) => layer)) addLegend(plot, data, axes);
  }
  for (const choice of root.querySelectorAll("[data-choice]")) if (!choice.follow) addControls(choice);

  // A notebook would take these keys for its own shortcuts.
  const onKey = (event) => {
    const [target] = event.composedPath();
    const isOurs = target.closest?.(".nbtime-controls, .nbtime-legend");
    if (isOurs && !event.shiftKey && /^(Arrow|Enter$| $)/.test(event.key)) event.stopPropagation();
  };
  window.removeEventListener("keydown", window.nbtimeOnSweepKey, true);
  window.addEventListener("keydown", (window.nbtimeOnSweepKey = onKey), true);
})();
