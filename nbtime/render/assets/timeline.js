// Turns each timeline's picture into a canvas that zooms. Times are nanoseconds.
// Only the boxes are painted. All other text is in the page, and so follows its theme.
(() => {
  const LEVEL = 19, TITLE = 22, AXIS = 18;
  const NARROWEST = 1000, CLICK_SLACK = 4, TICK_ROOM = 90;
  const RULE = "rgba(128,128,128,0.5)", SHADE = "rgba(128,128,128,0.1)", ACCENT = "#7d8590";
  const UNITS = [[1e9, "s"], [1e6, "ms"], [1e3, "µs"], [1, "ns"]];

  const clamp = (value, low, high) => Math.max(low, Math.min(value, high));
  const unitOf = (time) => UNITS.find(([size]) => time >= size * 0.9995) ?? UNITS[3];

  // A time, with the digits needed to tell it from one that is `step` away.
  function moment(time, step, unit = unitOf(time)) {
    const digits = clamp(Math.ceil(Math.log10(unit[0] / step) - 1e-9), 0, 9);
    return time ? `${(time / unit[0]).toFixed(digits)} ${unit[1]}` : "0";
  }
  const duration = (time) => moment(time, Math.max(10 ** (Math.floor(Math.log10(time * 1.0005)) - 2), 1));

  function make(tag, css, ...children) {
    const element = document.createElement(tag);
    element.style.cssText = css;
    element.append(...children);
    return element;
  }
  const named = (name, element) => Object.assign(element, { className: `nbtime-${name}` });

  function unpack(data) {
    const colours = new Map(data.colours);
    const styles = data.styles.map(([category, name, detail, labels]) => (
      { colour: colours.get(category), name, detail, labels }
    ));
    let y = AXIS;
    const bands = data.bands.map((band) => {
      const top = y + TITLE;
      y = top + band.levels.length * LEVEL;
      const levels = band.levels.map((numbers, depth) => {
        const spans = [];
        for (let i = 0, end = 0; i < numbers.length; i += 3) {
          const start = end + numbers[i];
          end = start + numbers[i + 1];
          spans.push({ start, end, style: styles[numbers[i + 2]], y: top + depth * LEVEL });
        }
        return spans;
      });
      return { ...band, top, levels };
    });
    return { bands, height: y + 2 };
  }

  function firstEndingAfter(spans, time) {
    let low = 0, high = spans.length;
    while (low < high) {
      const middle = (low + high) >> 1;
      if (spans[middle].end < time) low = middle + 1;
      else high = middle;
    }
    return low;
  }

  class Timeline {
    constructor(root) {
      const data = JSON.parse(root.dataset.spans);
      Object.assign(this, { total: data.total, ink: data.ink, from: 0, to: data.total }, unpack(data));
      const still = root.querySelector(".nbtime-still");
      const plot = this.plot(still.querySelector("img").alt);
      this.context = this.canvas.getContext("2d");
      if (!this.context) return;
      const hint = "Drag or Ctrl+scroll to zoom. Shift+drag to pan. Double-click a span to fit it.";
      const footer = make("div", "font-size:11px;opacity:0.7", make("div", "", hint), make("div", "", data.omission));
      still.replaceWith(this.toolbar(data.colours), plot, this.scrollbar(), footer);
      this.listen();
      new ResizeObserver(() => this.draw()).observe(plot);
      this.draw();
    }

    toolbar(colours) {
      const look = `font:inherit;color:inherit;background:none;border:1px solid ${RULE};border-radius:4px`;
      const button = (text, title, action, isUseless) => {
        const element = make("button", `${look};min-width:28px;padding:0 8px;cursor:pointer`, text);
        Object.assign(element, { type: "button", title, onclick: action });
        element.setAttribute("aria-label", title);
        return { element, isUseless };
      };
      const isWhole = () => this.length >= this.total;
      this.buttons = [
        button("+", "Zoom in", () => this.zoom(0.5), () => this.length <= NARROWEST),
        button("−", "Zoom out", () => this.zoom(2), isWhole),
        button("←", "Earlier", () => this.pan(-this.length / 3), () => this.from <= 0),
        button("→", "Later", () => this.pan(this.length / 3), () => this.to >= this.total),
        button("Reset", "Reset the zoom", () => this.show(0, this.total), isWhole),
      ];
      this.range = named("range", make("span", "margin-left:6px;opacity:0.75;white-space:nowrap"));
      const keys = colours.map(([name, colour]) => make("span", "white-space:nowrap",
        make("span", `display:inline-block;width:9px;height:9px;margin-right:4px;background:${colour}`), name));
      const row = "display:flex;flex-wrap:wrap;align-items:center";
      return make("div", `${row};justify-content:space-between;gap:4px 16px;margin-bottom:6px;font-size:12px`,
        make("div", `${row};gap:4px`, ...this.buttons.map(({ element }) => element), this.range),
        make("div", `${row};gap:0 12px`, ...keys));
    }

    plot(description) {
      const floating = "position:absolute;pointer-events:none;box-sizing:border-box";
      this.canvas = make("canvas", `display:block;width:100%;height:${this.height}px;cursor:crosshair;touch-action:pan-y`);
      this.canvas.setAttribute("role", "img");
      this.canvas.setAttribute("aria-label", description);
      this.ticks = named("ticks", make("div", `${floating};left:0;right:0;top:0;height:${AXIS}px;overflow:hidden;font-size:11px;opacity:0.75`));
      const titles = this.bands.map((band) => make("div",
        `${floating};left:4px;right:0;top:${band.top - TITLE + 4}px;font-weight:600;white-space:nowrap;overflow:hidden;text-overflow:ellipsis`,
        band.title));
      this.outline = make("div", `${floating};display:none;height:${LEVEL - 1}px;outline:1.5px solid`);
      this.selection = make("div", `${floating};display:none;top:0;bottom:0;border:solid ${ACCENT};border-width:0 1px;background:${ACCENT}33`);
      this.tip = named("tip", make("div",
        `${floating};display:none;z-index:1;width:max-content;max-width:min(100%,420px);padding:3px 8px;line-height:1.35;overflow-wrap:anywhere;border:1px solid ${RULE};border-radius:4px;box-shadow:0 2px 6px rgba(0,0,0,0.25)`));
      return make("div", "position:relative;font-size:12px;user-select:none;-webkit-user-select:none",
        this.canvas, this.ticks, ...titles, this.outline, this.selection, this.tip);
    }

    scrollbar() {
      this.thumb = make("div", `position:absolute;top:4px;height:6px;border-radius:3px;background:${RULE}`);
      const bar = named("scrollbar", make("div", "position:relative;height:14px;cursor:pointer;touch-action:none;user-select:none", this.thumb));
      const timeAt = (event) => (this.place(event).x / this.width) * this.total;
      let grip = 0;
      bar.onpointermove = (event) => {
        if (bar.hasPointerCapture(event.pointerId)) this.pan(timeAt(event) - grip - this.from);
      };
      bar.onpointerdown = (event) => {
        grip = event.target === this.thumb ? timeAt(event) - this.from : this.length / 2;
        bar.setPointerCapture(event.pointerId);
        this.pan(timeAt(event) - grip - this.from);
      };
      return bar;
    }

    get length() { return this.to - this.from; }
    get width() { return this.canvas.clientWidth; }
    timeAt(x) { return this.from + (x / this.width) * this.length; }
    xOf(time) { return ((time - this.from) / this.length) * this.width; }

    place(event) {
      const box = this.canvas.getBoundingClientRect();
      return { x: clamp(event.clientX - box.left, 0, box.width), y: event.clientY - box.top };
    }

    show(from, to) {
      const length = Math.min(Math.max(Math.round(to - from), NARROWEST), this.total);
      this.from = clamp(Math.round((from + to - length) / 2), 0, this.total - length);
      this.to = this.from + length;
      this.draw();
    }
    pan(time) { this.show(this.from + time, this.to + time); }
    zoom(factor, fixed = (this.from + this.to) / 2) {
      const scale = Math.max(factor, NARROWEST / this.length);
      this.show(fixed - (fixed - this.from) * scale, fixed + (this.to - fixed) * scale);
    }

    listen() {
      const { canvas, selection } = this;
      let drag = null;
      canvas.onpointerdown = (event) => {
        if (event.button) return;
        const place = this.place(event);
        drag = { x: place.x, time: this.timeAt(place.x), isPan: event.shiftKey };
        canvas.setPointerCapture(event.pointerId);
        this.hover(place);
      };
      // JupyterLab would extend its selection of cells.
      canvas.onmousedown = (event) => {
        if (event.shiftKey) {
          event.preventDefault();
          event.stopPropagation();
        }
      };
      canvas.onpointermove = (event) => {
        const place = this.place(event);
        if (!drag) return this.hover(place);
        if (drag.isPan) return this.pan(drag.time - this.timeAt(place.x));
        const width = Math.abs(place.x - drag.x);
        if (width <= CLICK_SLACK) return;
        Object.assign(selection.style, { display: "", left: `${Math.min(place.x, drag.x)}px`, width: `${width}px` });
        this.hover(null);
        this.explain(place, [duration(Math.abs(this.timeAt(place.x) - drag.time))]);
      };
      canvas.onpointerup = (event) => {
        const { x } = this.place(event);
        if (drag && !drag.isPan && Math.abs(x - drag.x) > CLICK_SLACK) {
          this.show(Math.min(drag.time, this.timeAt(x)), Math.max(drag.time, this.timeAt(x)));
        }
      };
      canvas.onlostpointercapture = () => {
        drag = null;
        selection.style.display = "none";
      };
      // A finger leaves as soon as it lifts, and its details should stay.
      canvas.onpointerleave = (event) => {
        if (event.pointerType !== "touch") this.hover(null);
      };
      canvas.ondblclick = (event) => {
        const span = this.spanAt(this.place(event));
        const margin = span ? (span.end - span.start) / 50 : 0;
        if (span) this.show(span.start - margin, span.end + margin);
        else this.show(0, this.total);
      };
      canvas.addEventListener("wheel", (event) => this.wheel(event), { passive: false });
    }

    // Plain scrolling is left to the page.
    wheel(event) {
      const pixels = event.deltaMode ? 30 : 1;
      const isSideways = Math.abs(event.deltaX) > Math.abs(event.deltaY);
      if (event.ctrlKey || event.metaKey) {
        this.zoom(Math.exp(clamp(event.deltaY * pixels, -50, 50) / 120), this.timeAt(this.place(event).x));
      } else if ((isSideways || event.shiftKey) && this.length < this.total) {
        this.pan((((isSideways ? event.deltaX : event.deltaY) * pixels) / this.width) * this.length);
      } else {
        return;
      }
      event.preventDefault();
    }

    // The span under a point, or else one within two pixels of it.
    spanAt({ x, y }) {
      const band = this.bands.find(({ top, levels }) => y >= top && y < top + levels.length * LEVEL);
      const spans = band?.levels[Math.floor((y - band.top) / LEVEL)] ?? [];
      const time = this.timeAt(x), next = firstEndingAfter(spans, time);
      const distance = (span) => Math.max(span.start - time, time - span.end, 0);
      return [spans[next], spans[next - 1]]
        .filter((span) => span && distance(span) <= (2 * this.length) / this.width)
        .sort((a, b) => distance(a) - distance(b))[0];
    }

    hover(place) {
      const span = place && this.spanAt(place);
      this.tip.style.display = this.outline.style.display = "none";
      if (!span) return;
      const [left, right] = [span.start, span.end].map((time) => clamp(this.xOf(time), 0, this.width));
      Object.assign(this.outline.style, { display: "", left: `${left}px`, top: `${span.y}px`, width: `${Math.max(right - left - 1, 1)}px` });
      const length = span.end - span.start, share = (100 * length) / this.total;
      const percent = share < 0.05 ? "<0.1" : share.toFixed(share < 9.95 ? 1 : 0);
      this.explain(place, [
        make("b", "", span.style.name),
        make("span", "opacity:0.75", span.style.detail),
        `${duration(length)} · ${percent}% of the run · starts at ${moment(span.start, Math.max(length / 10, 100))}`,
      ]);
    }

    explain({ x, y }, lines) {
      const { tip } = this;
      // The page's own background may be transparent, so the text tells which theme this is.
      const [red, green, blue] = getComputedStyle(tip).color.match(/[\d.]+/g).map(Number);
      tip.replaceChildren(...lines.map((line) => make("div", "", line)));
      Object.assign(tip.style, { display: "", background: red + green + blue > 384 ? "#26282b" : "#fff" });
      // An output's frame clips what leaves it; the toolbar and the footer give some room.
      const fitsBelow = y + 16 + tip.offsetHeight <= this.height + 30;
      tip.style.left = `${clamp(x + 12, 0, this.width - tip.offsetWidth)}px`;
      tip.style.top = `${fitsBelow ? y + 16 : Math.max(y - 12 - tip.offsetHeight, -30)}px`;
    }

    draw() {
      const { canvas, context, width, height } = this;
      if (!width) return;
      const ratio = window.devicePixelRatio || 1;
      Object.assign(canvas, { width: Math.round(width * ratio), height: Math.round(height * ratio) });
      context.scale(ratio, ratio);
      context.font = `11px ${getComputedStyle(canvas).fontFamily}`;
      context.textBaseline = "middle";
      this.drawAxis();
      for (const band of this.bands) {
        context.fillStyle = SHADE;
        context.fillRect(0, band.top, clamp(this.xOf(band.end), 0, width), band.levels.length * LEVEL - 1);
        for (const spans of band.levels) this.drawLevel(spans, width);
      }
      this.drawControls();
      this.hover(null);
      this.followScreen(ratio);
    }

    // A move to another screen changes the pixel ratio, but no size.
    followScreen(ratio) {
      if (ratio === this.ratio) return;
      this.ratio = ratio;
      const self = new WeakRef(this);
      matchMedia(`(resolution: ${ratio}dppx)`).addEventListener("change", redrawer(self), { once: true });
    }

    drawAxis() {
      const { context, width } = this;
      const least = (this.length * TICK_ROOM) / width, power = 10 ** Math.floor(Math.log10(least));
      const step = Math.max(power * [1, 2, 5, 10].find((factor) => power * factor >= least), 1);
      const labels = [];
      for (let time = Math.ceil(this.from / step) * step; time <= this.to; time += step) {
        const x = Math.round(this.xOf(time)), text = moment(time, step, unitOf(this.to));
        context.fillStyle = RULE;
        context.fillRect(x, 3, 1, AXIS - 3);
        context.fillStyle = "rgba(128,128,128,0.15)";
        for (const { top, levels } of this.bands) context.fillRect(x, top, 1, levels.length * LEVEL - 1);
        if (x + 8 + context.measureText(text).width <= width) {
          labels.push(make("span", `position:absolute;left:${x + 4}px;white-space:nowrap`, text));
        }
      }
      context.fillStyle = RULE;
      context.fillRect(0, AXIS - 1, width, 1);
      this.ticks.replaceChildren(...labels);
    }

    drawLevel(spans, width) {
      const { context, from, to } = this, scale = width / this.length;
      for (let i = firstEndingAfter(spans, from); i < spans.length && spans[i].start <= to; i++) {
        const span = spans[i];
        const left = Math.max((span.start - from) * scale, 0);
        const across = Math.min((span.end - from) * scale, width) - left;
        context.fillStyle = span.style.colour;
        context.fillRect(left, span.y, across > 3 ? across - 1 : Math.max(across, 0.4), LEVEL - 1);
        if (across > 18) {
          context.fillStyle = this.ink;
          context.fillText(this.label(span, across - 8), left + 4, span.y + LEVEL / 2);
        }
      }
    }

    label({ start, end, style: { labels } }, room) {
      const fits = (text) => this.context.measureText(text).width <= room;
      const whole = [`${labels[0]}  ${duration(end - start)}`, ...labels].find(fits);
      if (whole) return whole;
      const letters = [...labels[labels.length - 1]].slice(0, Math.floor(room / 4));
      while (letters.length >= 3 && !fits(`${letters.join("")}…`)) letters.pop();
      return letters.length >= 3 ? `${letters.join("")}…` : "";
    }

    drawControls() {
      const isWhole = this.length >= this.total;
      const ends = [this.from, this.to].map((time) => moment(time, this.length / 100, unitOf(this.to)));
      this.range.textContent = isWhole ? "" : ends.join(" to ");
      for (const { element, isUseless } of this.buttons) element.style.opacity = isUseless() ? 0.4 : 1;
      const across = Math.max((this.length / this.total) * this.width, 12);
      const left = isWhole ? 0 : (this.from / (this.total - this.length)) * (this.width - across);
      Object.assign(this.thumb.style, { left: `${left}px`, width: `${across}px` });
      this.thumb.parentElement.style.visibility = isWhole ? "hidden" : "";
    }
  }

  // The window keeps its listeners for good, and they must not keep a cleared output.
  const redrawer = (timeline) => () => timeline.deref()?.draw();

  // VS Code runs a script away from its output, so every timeline that is still a picture is taken.
  for (const still of document.querySelectorAll(".nbtime-timeline[data-spans] > .nbtime-still")) {
    new Timeline(still.parentElement);
  }
})();
