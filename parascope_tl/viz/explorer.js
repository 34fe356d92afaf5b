// The explorer's one front end. In a notebook, anywidget calls `render`; a saved page calls `showSaved`.
// Every text from a user or a model enters the page as a text node, never as markup.

const MOST_KEYWORD_ROWS = 8;
const FEWEST_TOKENS_AHEAD = 3;
const MOST_TOKENS_AHEAD = 48;
const KEY_PAUSE_MS = 150;

// ---------------------------------------------------------------- Building the page

/** An element. `name` is a tag with any classes, as in "div.pt-row". Children that are falsy are left out. */
function h(name, properties = {}, ...children) {
  const [tag, ...classes] = name.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  for (const [key, value] of Object.entries(properties)) {
    if (key.includes("-") || key === "role") node.setAttribute(key, value);
    else if (key.startsWith("on")) node.addEventListener(key.slice(2), value);
    else node[key] = value;
  }
  // JupyterLab would take the keys for its shortcuts. It looks for this on the focused element itself.
  if (node.matches("button, input, textarea, summary, [tabindex]")) node.dataset.lmSuppressShortcuts = true;
  node.append(...children.flat().filter(Boolean));
  return node;
}

function button(label, onclick, properties = {}) {
  return h("button", { type: "button", onclick, ...properties }, label);
}

const drawnFrom = new WeakMap();

/** Replace a node's children only if `inputs` changed, so that focus and marked text outlast other updates. */
function redraw(node, inputs, makeChildren) {
  const signature = JSON.stringify(inputs);
  if (drawnFrom.get(node) === signature) return;
  drawnFrom.set(node, signature);
  const focused = [...node.querySelectorAll("button")].indexOf(node.getRootNode().activeElement);
  node.replaceChildren(...[makeChildren()].flat().filter(Boolean));
  node.querySelectorAll("button")[focused]?.focus();
}

/** A token's text with its invisible parts shown. An empty one holds the first bytes of the next character. */
function visible(piece) {
  const picture = (character) => String.fromCharCode(0x2400 + character.charCodeAt(0));
  return piece.replaceAll("\n", "↵").replace(/[\0-\x08\x0b-\x1f]/g, picture) || "·";
}

const range = (first, last) => Array.from({ length: last - first + 1 }, (_, step) => first + step);
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const same = (one, other) => JSON.stringify(one) === JSON.stringify(other);
const layerText = (layers) => (layers ? `layers ${layers[0]}–${layers[1]}` : "all layers");

// ---------------------------------------------------------------- Readings

/** The fields of `Reader` in analysis/readings.py, in their order. */
function reader(kind, { name = "", layers = null, candidates = [], source = null } = {}) {
  return [kind, name, layers, candidates, source];
}

/** All that the kernel has sent. A reading holds a `value`, an `error`, or the `partial` text so far. */
class Readings {
  #byReader = new Map();

  add({ document, reader, python, rows }) {
    const key = JSON.stringify([document, reader]);
    if (!this.#byReader.has(key)) this.#byReader.set(key, { document, reader, python, spans: new Map() });
    for (const [first, last, reading] of rows) this.#byReader.get(key).spans.set(`${first} ${last}`, reading);
  }

  of(document, reader) {
    return this.#byReader.get(JSON.stringify([document, reader]));
  }

  ofKind(document, kind) {
    return [...this.#byReader.values()].filter((entry) => entry.document === document && entry.reader[0] === kind);
  }

  /** Drop those that hold this field, since the kernel will make them anew. */
  drop(field) {
    for (const { spans } of this.#byReader.values()) {
      for (const [span, reading] of spans) if (field in reading) spans.delete(span);
    }
  }
}

/** The spans of an entry of `Readings` that have a value. */
function spansRead(entry) {
  return [...(entry?.spans ?? [])]
    .filter(([, reading]) => "value" in reading)
    .map(([span]) => span.split(" ").map(Number));
}

// ---------------------------------------------------------------- State

/** What is chosen and what is known. `send` reaches the kernel; a saved page has none. */
class State {
  readings = new Readings();
  selection = null; // [anchor, focus]
  question = null; // { name, candidates }
  colouredBy = null; // the index of a candidate
  source = null; // a token of the second document
  isPatching = false;
  writing = null; // { isSecond, text }
  status = null;
  error = null;
  wasCancelled = false;
  code = null; // { title, text }
  onChange = () => {};

  constructor(page, send) {
    Object.assign(this, { page, send, isLive: Boolean(send), layers: page.layers });
  }

  get doc() {
    return this.page.document;
  }

  get span() {
    return this.selection && [Math.min(...this.selection), Math.max(...this.selection)];
  }

  get questionReader() {
    return (
      this.question && reader("question", { ...this.question, layers: this.page.oracle.narrows ? this.layers : null })
    );
  }

  get patchReaders() {
    if (!this.isPatching || this.source === null) return null;
    return [reader("patch"), reader("patch", { layers: this.layers, source: [this.page.second.number, this.source] })];
  }

  decoderReader({ name, narrows }) {
    return reader("decoder", { name, layers: narrows ? this.layers : null });
  }

  entry(reader) {
    return this.readings.of(this.doc.number, reader);
  }

  reading(reader, first, last = first) {
    return this.entry(reader)?.spans.get(`${first} ${last}`);
  }

  /** What stands where a reading is missing. */
  get absence() {
    if (!this.isLive) return "Not read before this page was saved.";
    return this.status ? "Waiting…" : this.wasCancelled ? "Cancelled." : "Not read yet.";
  }

  /** Most urgent first, each as [reader, first, last, whether each token is read by itself]. */
  wanted() {
    const wanted = [];
    if (this.span) {
      const [first, last] = this.span;
      wanted.push([reader("keywords"), Math.max(first, last - MOST_KEYWORD_ROWS + 1), last, true]);
      if (this.question) wanted.push([this.questionReader, first, last, false]);
      const decoders = this.page.decoders.map((decoder) => this.decoderReader(decoder));
      wanted.push(...[...(this.patchReaders ?? []), ...decoders].map((one) => [one, last, last, false]));
    }
    if (this.colouredBy !== null) wanted.push([this.questionReader, 0, this.doc.pieces.length - 1, true]);
    return wanted;
  }

  /** Change what is shown. */
  set(changes) {
    Object.assign(this, changes);
    this.onChange();
  }

  /** Change what is shown, and have the kernel read what that needs. */
  choose(changes = {}) {
    this.set({ code: null, ...changes });
    if (!this.isLive) return;
    this.readings.drop("error");
    this.readings.drop("partial");
    this.#request({ type: "want", document: this.doc.number, wanted: this.wanted() });
  }

  write(messages, isSecond) {
    this.readings.drop("partial");
    this.set({ writing: { isSecond, text: "" } });
    this.#request({ type: "write", messages, isSecond });
  }

  cancel() {
    if (!this.status) return;
    this.send({ type: "cancel" });
    this.set({ wasCancelled: true, writing: null, status: "Stopping" });
  }

  receive(message) {
    if (message.type === "readings") this.readings.add(message);
    if (message.type === "status") this.status = message.text;
    if (message.type === "writing" && this.writing) this.writing.text = message.text;
    if (message.type === "error") Object.assign(this, { error: message.text, writing: null });
    this.onChange();
  }

  /** A new document. Positions in a text that has changed mean nothing. */
  turnTo(page) {
    const isNew = (key) => !same(page[key]?.pieces, this.page[key]?.pieces);
    const [selection, source] = [isNew("document") ? null : this.selection, isNew("second") ? null : this.source];
    this.choose({ page, selection, source, writing: null });
  }

  #request(message) {
    this.send(message);
    this.set({ status: this.status ?? "Waiting for the kernel", wasCancelled: false, error: null });
  }
}

// ---------------------------------------------------------------- Parts of the page
// Each takes the state, and gives its node with a function that brings it up to date.

/** A document's tokens. `onSelect` gets [anchor, focus], and whether the user has finished choosing. */
function tokenText(doc, label, onSelect) {
  const id = `pt-${Math.random().toString(36).slice(2)}`;
  const boundaries = doc.paragraphs.map((paragraph) => paragraph.boundary);
  const isTemplate = (index) =>
    doc.turns.length > 0 && !doc.turns.some((turn) => turn.start <= index && index < turn.end);
  const node = h("div.pt-text", { tabIndex: 0, role: "listbox", "aria-label": label, "aria-multiselectable": true });
  const tokens = doc.pieces.map((piece, index) => {
    const token = h("span.pt-token", { id: `${id}-${index}`, role: "option", "data-index": index }, visible(piece));
    token.classList.toggle("pt-boundary", boundaries.includes(index));
    token.classList.toggle("pt-template", isTemplate(index));
    token.classList.toggle("pt-prompt", index < doc.promptLength);
    node.append(token, "\n".repeat(piece.split("\n").length - 1));
    return token;
  });

  let selection = null;
  let isDragging = false;
  let keyTimer;
  const indexAt = (event) => Number(event.target.dataset?.index ?? NaN);
  node.onmousedown = (event) => {
    if (event.button !== 0 || Number.isNaN(indexAt(event))) return;
    isDragging = true;
    onSelect([event.shiftKey && selection ? selection[0] : indexAt(event), indexAt(event)], false);
    const drop = () => ((isDragging = false), onSelect(selection, true));
    addEventListener("mouseup", drop, { once: true, capture: true });
  };
  node.onmouseover = (event) => {
    if (isDragging && !Number.isNaN(indexAt(event))) onSelect([selection[0], indexAt(event)], false);
  };
  node.onkeydown = (event) => {
    const now = selection?.[1];
    const targets = {
      ArrowLeft: now - 1,
      ArrowRight: now + 1,
      ArrowUp: boundaries.findLast((boundary) => boundary < now) ?? now,
      ArrowDown: boundaries.find((boundary) => boundary > now) ?? now,
      Home: 0,
      End: tokens.length - 1,
    };
    if (!(event.key in targets) || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    const target = Number.isInteger(targets[event.key]) ? targets[event.key] : (boundaries[0] ?? 0);
    const focus = clamp(target, 0, tokens.length - 1);
    onSelect([event.shiftKey && selection ? selection[0] : focus, focus], false);
    clearTimeout(keyTimer);
    keyTimer = setTimeout(() => onSelect(selection, true), KEY_PAUSE_MS);
  };

  /** Only the text scrolls, and never the page around it. */
  function reveal(token) {
    node.setAttribute("aria-activedescendant", token.id);
    const [inner, outer] = [token.getBoundingClientRect(), node.getBoundingClientRect()];
    if (inner.top < outer.top || inner.bottom > outer.bottom)
      node.scrollTop += inner.top - outer.top - outer.height / 2;
  }

  const covered = (pair) => (pair ? range(Math.min(...pair), Math.max(...pair)) : []);
  return {
    node,
    select(next) {
      if (same(next, selection)) return;
      for (const index of covered(selection)) tokens[index].removeAttribute("aria-selected");
      for (const index of covered(next)) tokens[index].setAttribute("aria-selected", true);
      if (next) reveal(tokens[next[1]]);
      selection = next;
    },
    /** `probabilityOf` gives a token's value from 0 to 1, or undefined. */
    colour(probabilityOf) {
      node.classList.toggle("pt-coloured", Boolean(probabilityOf));
      tokens.forEach((token, index) => {
        const probability = probabilityOf?.(index);
        const title = `Token ${index}` + (probability === undefined ? "" : `: ${probability.toFixed(2)}`);
        if (token.title === title) return;
        token.title = title;
        token.classList.toggle("pt-scored", probability !== undefined);
        token.style.setProperty("--pt-value", probability ?? 0);
      });
    },
  };
}

/** Holds the tokens of `page[key]`, and builds them anew when that document changes. */
function documentPart(state, key, label, onSelect) {
  const node = h("div");
  let text;
  return {
    node,
    update(selection, probabilityOf) {
      const doc = state.page[key];
      const select = (chosen, isFinal) => (text.select(chosen), onSelect(chosen, isFinal));
      redraw(node, doc?.number, () => (text = doc && tokenText(doc, label, select))?.node);
      text?.select(selection);
      text?.colour(probabilityOf);
    },
  };
}

function toolbar(state) {
  const top = state.page.layerCount - 1;
  const field = (label) => h("input", { type: "number", min: 0, max: top, "aria-label": label, onchange: narrow });
  const fields = [field("First layer"), field("Last layer")];
  const reset = button("Reset", () => state.choose({ layers: state.page.layers }));
  const layers = h("span.pt-layers", {}, "Layers", fields[0], "to", fields[1], reset);
  const title = h("span.pt-title");
  const status = h("span.pt-status", { role: "status" });
  const action = button("", () => (state.status ? state.cancel() : state.choose()));

  function narrow() {
    const [first, last] = fields
      .map((input, side) => clamp(Math.round(input.value || side * top), 0, top))
      .sort((a, b) => a - b);
    [fields[0].value, fields[1].value] = [first, last];
    const chosen = first === 0 && last === top ? null : [first, last];
    if (!same(chosen, state.layers)) state.choose({ layers: chosen });
  }

  let shownLayers;
  function update() {
    title.textContent = `${state.page.model} · ${state.doc.pieces.length.toLocaleString("en")} tokens`;
    if (shownLayers !== state.layers) [fields[0].value, fields[1].value] = (shownLayers = state.layers) ?? [0, top];
    for (const input of fields) input.disabled = !state.isLive;
    reset.hidden = same(state.layers, state.page.layers);
    const idle = state.error ? "Failed" : state.wasCancelled ? "Cancelled" : "Ready";
    const text = state.isLive ? (state.status ? `${state.status}…` : idle) : "Saved page, read in advance";
    if (status.textContent !== text) status.textContent = status.title = text;
    status.classList.toggle("pt-busy", Boolean(state.status));
    action.textContent = state.status ? "Cancel" : "Resume";
    action.style.visibility = state.status || state.wasCancelled || state.error ? "" : "hidden";
  }
  return { node: h("div.pt-toolbar", {}, title, layers, status, state.isLive && action), update };
}

/** A titled reading with its Python. `update` takes the reading, and a function that draws its value. */
function card(state, name) {
  const title = h("span.pt-name");
  const note = h("div.pt-note");
  const body = h("div.pt-body");
  const python = button("Python", null, { className: "pt-quiet", title: "Show the Python that makes this reading" });
  const node = h("div.pt-card", { "data-card": name }, h("div.pt-row", {}, title, python), note, body);
  const drawText = (text) => text || h("span.pt-note", {}, "It wrote nothing.");

  function update({
    heading = name,
    about = "",
    reader,
    span,
    reading = state.reading(reader, ...span),
    draw = drawText,
  }) {
    redraw(title, heading, () => heading);
    redraw(note, about, () => about);
    const phase = Object.keys(reading ?? { absent: 0 })[0];
    body.dataset.phase = phase === "partial" && !state.status ? "stopped" : phase;
    redraw(body, [reader, span, reading ?? state.absence, body.dataset.phase], () => {
      if (phase === "value") return draw(reading.value);
      if (body.dataset.phase === "stopped") return [reading.partial, h("span.pt-note", {}, " Cancelled.")];
      return reading?.partial ?? reading?.error ?? state.absence;
    });
    python.style.visibility = state.entry(reader) ? "" : "hidden";
    python.onclick = () => {
      const lines = [
        "import parascope_tl as pt",
        "",
        state.doc.python,
        `first, last = ${span.join(", ")}`,
        state.entry(reader).python,
      ];
      state.set({ code: { title: heading, text: lines.join("\n") } });
    };
  }
  return { node, update };
}

function describeSelection({ doc, span: [first, last], page }) {
  const shown = doc.pieces.slice(first, last + 1).map(visible);
  const text = shown.length > 12 ? `${shown.slice(0, 5).join("")} … ${shown.slice(-6).join("")}` : shown.join("");
  const next = doc.paragraphs.findIndex((paragraph) => paragraph.boundary === last);
  const notes = [next >= 0 && `the boundary before ${page.unit} ${next + 1}`, first < last && "decoders read the last"];
  return [
    h("b", {}, first < last ? `Tokens ${first}–${last}` : `Token ${last}`),
    h("span.pt-chip.pt-chosen", {}, text),
    h("span.pt-note", {}, notes.filter(Boolean).join("; ")),
  ];
}

/** The text after the selection, to the end of its paragraph or message. */
function describeWhatFollows({ doc, span: [, last] }) {
  const ends = [...doc.turns, ...doc.paragraphs]
    .map((part) => part.end)
    .filter((end) => end > last + 1 + FEWEST_TOKENS_AHEAD);
  const end = Math.min(doc.pieces.length, ...ends);
  const cut = Math.min(end, last + 1 + MOST_TOKENS_AHEAD);
  const text =
    doc.pieces
      .slice(last + 1, cut)
      .join("")
      .trim() + (cut < end ? " …" : "");
  const inReply = doc.isWritten ? "What the model really wrote next" : "What the text says next";
  return [
    h("div.pt-name", {}, last + 1 < doc.promptLength ? "What follows in the prompt" : inReply),
    h("div.pt-body", {}, text || h("span.pt-note", {}, "Nothing: the text ends here.")),
  ];
}

function panel(state) {
  const heading = h("div.pt-row.pt-selection");
  const truth = h("div.pt-card.pt-truth");
  const keywords = card(state, "Keywords");
  const cards = state.page.decoders.map((decoder) => ({ decoder, ...card(state, decoder.name) }));
  const [decoders, controls] = [false, true].map((side) => cards.filter(({ decoder }) => decoder.isControl === side));
  const rows = range(0, Math.max(decoders.length, controls.length) - 1);
  const grid = h(
    "div.pt-pair",
    {},
    h("div.pt-caption", {}, "Decoded from this token"),
    h("div.pt-caption", {}, "Controls"),
    rows.flatMap((row) => [decoders, controls].map((side) => side[row]?.node ?? h("div"))),
  );
  const content = h("div.pt-stack", {}, heading, keywords.node, grid, truth);
  const empty = h(
    "div.pt-empty",
    {},
    h("b", {}, "Click a token, or drag over several."),
    h(
      "div",
      {},
      `You will see what its activations say is coming. The boundaries between ${state.page.unit}s tell most.`,
    ),
    h("div", {}, "With the text in focus, ← and → move, Shift extends, ↑ and ↓ jump to a boundary, and Esc cancels."),
  );

  function updateKeywords([first, last]) {
    const indices = range(Math.max(first, last - MOST_KEYWORD_ROWS + 1), last);
    const readings = indices.map((index) => state.reading(reader("keywords"), index));
    const chips = (words) =>
      words?.length ? words.map((word) => h("span.pt-chip", {}, word)) : h("span.pt-note", {}, "none");
    const row = (words, place) => {
      const token = first < last && h("span.pt-label", {}, visible(state.doc.pieces[indices[place]]));
      return h("div.pt-words", {}, token, chips(words));
    };
    keywords.update({
      about:
        "Words that stand out in the next token's odds" +
        (indices[0] > first ? `, for the last ${indices.length} tokens` : ""),
      reader: reader("keywords"),
      span: [first, last],
      reading: readings.every((one) => one?.value)
        ? { value: readings.map((one) => one.value) }
        : (readings.find((one) => one?.error) ?? null),
      draw: (lists) => lists.map(row),
    });
  }

  function update() {
    [empty.hidden, content.hidden] = [Boolean(state.span), !state.span];
    if (!state.span) return;
    const last = state.span[1];
    redraw(heading, [state.doc.number, state.span], () => describeSelection(state));
    redraw(truth, [state.doc.number, last], () => describeWhatFollows(state));
    updateKeywords(state.span);
    for (const { decoder, update } of cards) {
      const about = decoder.note + (decoder.narrows && state.layers ? `; ${layerText(state.layers)}` : "");
      update({ about, reader: state.decoderReader(decoder), span: [last, last] });
    }
  }
  return { node: h("div.pt-panel", {}, empty, content), update };
}

function legend(state) {
  const scale = h("span.pt-scale");
  const marks = [
    h("span", {}, "Click or drag to select"),
    h("span", {}, h("span.pt-token.pt-boundary", {}, "↵"), ` last token before a ${state.page.unit}`),
    h("span", {}, h("span.pt-token.pt-prompt", {}, "Aa"), " prompt"),
  ];

  function update() {
    const isColoured = state.colouredBy !== null;
    const total = state.doc.pieces.length;
    const read = isColoured
      ? spansRead(state.entry(state.questionReader)).filter(([first, last]) => first === last).length
      : 0;
    const failure =
      isColoured && [...(state.entry(state.questionReader)?.spans.values() ?? [])].find((one) => one.error)?.error;
    redraw(
      scale,
      [state.question, state.colouredBy, read, total, failure],
      () =>
        isColoured && [
          h("span", {}, "Probability of ", h("b", {}, state.question.candidates[state.colouredBy]), ":"),
          h("span", {}, "0 ", h("span.pt-gradient"), " 1"),
          read < total && h("span", {}, `(${read} of ${total} tokens read; the rest are dotted)`),
          failure && h("span.pt-error", { role: "alert" }, failure),
        ],
    );
  }
  return { node: h("div.pt-legend", {}, marks, scale), update };
}

/** The reading that answers the question. A saved page has each token's, but seldom a span's. */
function answerFor(state) {
  const [first, last] = state.span;
  const reading = state.reading(state.questionReader, first, last);
  if (reading || state.isLive || first === last)
    return { reading, how: first < last ? "the tokens together" : "this token" };
  const each = range(first, last).map((index) => state.reading(state.questionReader, index)?.value);
  if (!state.question.candidates.length) return { span: [last, last], how: "the last token" };
  const mean = (_, place) => each.reduce((sum, values) => sum + values[place], 0) / each.length;
  return { reading: each.every(Boolean) ? { value: each[0].map(mean) } : null, how: "the mean over single tokens" };
}

function questionBox(state) {
  const question = h("input", { placeholder: "What is the text about?", "aria-label": "Question", required: true });
  const candidates = h("input", {
    placeholder: "Candidates, such as: tides, jazz (optional)",
    "aria-label": "Candidate answers",
  });
  const everyToken = button("Ask every token", () => ask(true));
  const controls = [question, candidates, h("button", {}, "Ask"), everyToken];
  const form = h(
    "form.pt-ask",
    { onsubmit: (event) => (event.preventDefault(), ask(false)), hidden: !state.isLive },
    controls,
  );
  const earlier = h("div.pt-words");
  const colours = h("div.pt-words");
  const answer = card(state, "Answer");
  const hint = h("div.pt-note");

  function ask(isEveryToken) {
    question.value = question.value.trim();
    if (!form.reportValidity()) return;
    if (isEveryToken && !candidates.value.trim()) candidates.value = "Yes, No";
    const listed = [
      ...new Set(
        candidates.value
          .split(",")
          .map((text) => text.trim())
          .filter(Boolean),
      ),
    ];
    const asked = { name: question.value, candidates: listed };
    const kept = same(asked, state.question) ? state.colouredBy : null;
    state.choose({ question: asked, colouredBy: isEveryToken && listed.length ? (kept ?? 0) : kept });
  }

  function recall([, name, layers, listed]) {
    [question.value, candidates.value] = [name, listed.join(", ")];
    state.set({ question: { name, candidates: listed }, layers: state.page.oracle.narrows ? layers : state.layers });
    const spans = spansRead(state.entry(state.questionReader));
    const isWhole = spans.filter(([first, last]) => first === last).length === state.doc.pieces.length;
    state.choose({
      colouredBy: isWhole && listed.length ? 0 : null,
      selection: isWhole ? state.selection : (spans.at(-1) ?? state.selection),
    });
  }

  /** The questions that were given in advance, and those that have been answered. */
  function knownQuestions() {
    const layers = state.page.oracle.narrows ? state.page.layers : null;
    const given = state.page.questions.map(([name, candidates]) => reader("question", { name, candidates, layers }));
    const asked = state.readings.ofKind(state.doc.number, "question").filter((entry) => spansRead(entry).length);
    return [...new Set([...given, ...asked.map((entry) => entry.reader)].map((one) => JSON.stringify(one)))].map(
      (one) => JSON.parse(one),
    );
  }

  function questionButton(one) {
    const [, name, layers, listed] = one;
    const isActive = same(one, state.questionReader);
    const toggle = () => (isActive ? state.choose({ question: null, colouredBy: null }) : recall(one));
    const title = isActive ? "Click to stop asking this" : listed.join(", ");
    return button(name + (layers ? ` (${layerText(layers)})` : ""), toggle, { "aria-pressed": isActive, title });
  }

  const bars = (probabilities) =>
    probabilities.map((probability, place) => {
      const bar = h("span.pt-bar", { style: `--pt-value: ${probability}` });
      return h("div.pt-odds", {}, h("span", {}, state.question.candidates[place]), bar, probability.toFixed(2));
    });

  function update() {
    const known = knownQuestions();
    redraw(
      earlier,
      [known, state.questionReader],
      () => known.length && [h("span.pt-note", {}, "Questions"), ...known.map(questionButton)],
    );
    redraw(
      colours,
      [state.question, state.colouredBy],
      () =>
        state.colouredBy !== null && [
          h("span.pt-note", {}, "Colour by"),
          ...state.question.candidates.map((name, place) =>
            button(name, () => state.set({ colouredBy: place }), { "aria-pressed": place === state.colouredBy }),
          ),
        ],
    );
    const noQuestions =
      !state.isLive &&
      !known.length &&
      "This page was saved with no questions. Give them to save(), or as --questions.";
    hint.textContent = noQuestions || (state.question && !state.span ? "Select a token to see its answer." : "");
    answer.node.hidden = !(state.question && state.span);
    if (answer.node.hidden) return;
    const { how, ...found } = answerFor(state);
    const listed = state.question.candidates;
    const isWeak = !state.page.oracle.isTrained && same(listed.map((text) => text.toLowerCase()).sort(), ["no", "yes"]);
    const caveat = isWeak
      ? ". An untrained oracle is weak at yes or no"
      : listed.length
        ? ""
        : ". A free answer gets the gist at best";
    const about = `From ${how}` + (state.page.oracle.narrows ? `, ${layerText(state.layers)}` : "") + caveat;
    answer.update({
      heading: state.question.name,
      about,
      reader: state.questionReader,
      span: state.span,
      draw: listed.length ? bars : undefined,
      ...found,
    });
  }
  const node = h(
    "div.pt-stack",
    {},
    h("div.pt-caption", {}, "Ask about the activations"),
    form,
    earlier,
    colours,
    hint,
    answer.node,
  );
  return { node, update };
}

/** A box for each message of a prompt, and the reply as it is written. */
function promptForm(state, isSecond) {
  const boxes = h("div.pt-stack");
  const reply = h("div.pt-body", { "data-phase": "partial" });
  const run = h("button", {}, isSecond ? "Write the second document" : "Run again");
  const note = h("span.pt-note", {}, isSecond ? "" : "The new reply replaces this document and its readings.");
  const node = h("form.pt-stack", { onsubmit, hidden: !state.isLive }, boxes, h("div.pt-words", {}, run, note), reply);
  const doc = () => (isSecond && state.page.second) || state.doc;

  function onsubmit(event) {
    event.preventDefault();
    const texts = boxes.querySelectorAll("textarea");
    state.write(
      doc().messages.map(({ role }, place) => ({ role, content: texts[place].value })),
      isSecond,
    );
  }

  function box({ role, content }, _, all) {
    const label = all.length > 1 ? role : isSecond ? "Second prompt" : "Prompt";
    return h("label.pt-stack.pt-note", {}, label, h("textarea", { value: content, rows: 2 }));
  }

  function update() {
    redraw(boxes, doc().messages, () => doc().messages.map(box));
    reply.hidden = state.writing?.isSecond !== isSecond;
    reply.textContent = state.writing?.text ?? "";
  }
  return { node, update };
}

function patchBox(state) {
  const pick = ([, source], isFinal) => (isFinal ? state.choose({ source }) : state.set({ source }));
  const second = documentPart(state, "second", "Tokens of the second document", pick);
  const form = promptForm(state, true);
  const hint = h("div.pt-note");
  const earlier = h("div.pt-words");
  const cards = [card(state, "Unpatched"), card(state, "Patched")];
  const pair = h(
    "div.pt-pair",
    {},
    cards.map(({ node }) => node),
  );
  const content = h("div.pt-stack", {}, form.node, hint, second.node, earlier, pair);
  const node = h(
    "details",
    { ontoggle: () => state.choose({ isPatching: node.open }) },
    h("summary", {}, "Patch from a second document"),
    content,
  );

  function patchButton({ layers, source, last }) {
    const label = `${source} → ${last}` + (layers ? ` (${layerText(layers)})` : "");
    return button(label, () => state.choose({ layers, source, selection: [last, last] }));
  }

  function knownPatches() {
    return state.readings.ofKind(state.doc.number, "patch").flatMap((entry) => {
      const [, , layers, , from] = entry.reader;
      return from && from[0] === state.page.second?.number
        ? spansRead(entry).map(([last]) => ({ layers, source: from[1], last }))
        : [];
    });
  }

  function instruction() {
    if (!state.page.second)
      return "Have the model write a second document. You can then copy one of its tokens' states into the selected token.";
    if (!state.isLive) return "Choose one of the patches that were made before this page was saved.";
    return state.span
      ? `Click the token whose states are to replace those of token ${state.span[1]}.`
      : "Select a token in each of the two documents.";
  }

  function update() {
    const patches = knownPatches();
    node.hidden = !state.isLive && !patches.length;
    form.update();
    hint.textContent = instruction();
    second.update(state.source === null ? null : [state.source, state.source]);
    redraw(
      earlier,
      patches,
      () => patches.length && [h("span.pt-note", {}, "Patches made"), ...patches.map(patchButton)],
    );
    pair.hidden = !(state.span && state.patchReaders);
    if (pair.hidden) return;
    const last = state.span[1];
    const notes = [
      `The model writes on from token ${last}`,
      `The same, with the states of the second document's token ${state.source} at ${layerText(state.layers)}`,
    ];
    cards.forEach(({ update }, side) =>
      update({ about: notes[side], reader: state.patchReaders[side], span: [last, last] }),
    );
  }
  return { node, update };
}

function codeBox(state) {
  const title = h("span.pt-name");
  const code = h("pre", { tabIndex: 0 });
  const copy = button("Copy", async () => {
    getSelection().selectAllChildren(code);
    const isCopied = await navigator.clipboard?.writeText(code.textContent).then(
      () => true,
      () => false,
    );
    copy.textContent = isCopied ? "Copied" : "Selected: now press Ctrl+C";
  });
  const actions = h(
    "span.pt-words",
    {},
    copy,
    button("Close", () => state.set({ code: null })),
  );
  const node = h(
    "div.pt-card.pt-code",
    {},
    h("div.pt-row", {}, title, actions),
    h("div.pt-note", {}, "It needs your model as scope."),
    code,
  );

  let shown = null;
  function update() {
    node.hidden = !state.code;
    if (shown === state.code || !(shown = state.code)) return;
    [title.textContent, code.textContent, copy.textContent] = [`Python for: ${shown.title}`, shown.text, "Copy"];
    node.scrollIntoView({ block: "nearest" });
    copy.focus();
  }
  return { node, update };
}

// ---------------------------------------------------------------- The whole

/** JupyterLab cancels what Enter would do in any field within a cell, so that is done here. */
function handleEnter(event) {
  const field = event.target;
  if (event.key !== "Enter" || event.isComposing || !field.matches("input, textarea")) return;
  event.preventDefault();
  const isNewLine = field.matches("textarea") && !(event.shiftKey || event.ctrlKey || event.metaKey);
  if (isNewLine) field.setRangeText("\n", field.selectionStart, field.selectionEnd, "end");
  else if (field.form) field.form.requestSubmit();
  else field.dispatchEvent(new Event("change"));
}

function show(element, state) {
  const select = (selection, isFinal) => (isFinal ? state.choose({ selection }) : state.set({ selection }));
  const text = documentPart(state, "document", "Tokens of the document", select);
  const error = h("div.pt-error", { role: "alert" });
  const parts = [toolbar, legend, questionBox, panel, codeBox, patchBox].map((part) => part(state));
  const [bar, marks, questions, readings, code, patch] = parts.map((part) => part.node);
  const prompt = promptForm(state, false);
  const editor = h("details", { hidden: !state.isLive }, h("summary", {}, "Edit the prompt"), prompt.node);
  const columns = h("div.pt-columns", {}, h("div", {}, text.node, marks), readings, questions);
  const options = { onkeydown: (event) => (event.key === "Escape" ? state.cancel() : handleEnter(event)) };
  // MathJax would typeset a model's dollar signs.
  element.append(h("div.pt-explorer.tex2jax_ignore.mathjax_ignore", options, bar, error, columns, code, editor, patch));

  function update() {
    const spans = state.colouredBy === null ? null : (state.entry(state.questionReader)?.spans ?? new Map());
    text.update(state.selection, spans && ((index) => spans.get(`${index} ${index}`)?.value?.[state.colouredBy]));
    const isNewError = state.error && state.error !== error.textContent;
    redraw(error, state.error, () => state.error);
    if (isNewError) error.scrollIntoView({ block: "nearest" });
    for (const part of [...parts, prompt]) part.update();
  }

  let frame = null;
  state.onChange = () => (frame ??= requestAnimationFrame(() => ((frame = null), update())));
  update();
}

function showSaved(element, page, messages) {
  const state = new State(page, null);
  for (const message of messages) state.receive(message);
  const boundary = (page.document.paragraphs[1] ?? page.document.paragraphs[0])?.boundary;
  const [name, candidates] = page.questions[0] ?? [];
  state.selection = boundary === undefined ? null : [boundary, boundary];
  state.question = name ? { name, candidates } : null;
  state.colouredBy = candidates?.length ? 0 : null;
  show(element, state);
}

function render({ model, el }) {
  const state = new State(model.get("page"), (message) => model.send(message));
  model.on("msg:custom", (message) => state.receive(message));
  model.on("change:page", () => state.turnTo(model.get("page")));
  show(el, state);
  model.send({ type: "hello" });
  state.choose();
}

export default { render };
