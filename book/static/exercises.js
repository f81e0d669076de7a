// Answer boxes, editors and progress. book/glue/exercises.py leaves a div.task for each.
(() => {
  const STATIC = new URL(".", document.currentScript.src);
  const MAX_SECONDS = 60; // for one run: a model solution takes under 5 on the machine that built the page
  const NO_RUNTIME =
    "This copy of the book cannot run Python. In the book's folder, run `make read` and open the " +
    "address that it prints. Or download this page as a notebook.";
  const NOT_LOADED =
    "Python could not be loaded. If you built this copy yourself, use `make read`, which adds it. " +
    "Otherwise check your connection and run again, or download this page as a notebook.";

  const button = (textContent, onclick, className = "") => make("button", { type: "button", textContent, onclick, className });
  const prose = (text) => text.split("`").map((part, i) => (i % 2 ? make("code", {}, part) : part));

  const tasks = [...document.querySelectorAll("div.task")].map((element) => {
    const task = JSON.parse(element.dataset.task);
    return { ...task, element, key: `${PAGE}:${task.id}` };
  });
  const marked = tasks.filter((task) => ["number", "code", "spoken"].includes(task.kind) && !task.why);
  const titleOf = (task) => document.querySelector(`[id="${task.label}"] .caption-number`)?.textContent.trim() ?? "";

  // Progress

  const progress = make("p", { className: "solved-so-far" });

  function showProgress() {
    const labels = [...new Set(marked.map((task) => task.label))];
    const open = labels.filter((label) => marked.some((task) => task.label === label && !recall(task.key).solved));
    for (const label of labels) document.getElementById(label)?.classList.toggle("solved", !open.includes(label));
    if (labels.length) {
      const solved = labels.length - open.length;
      remember(PAGE, { solved, of: labels.length });
      progress.replaceChildren(
        make("progress", { value: solved, max: labels.length, ariaHidden: true }),
        make("a", { href: `#${open[0] ?? labels[0]}` }, `${solved} of ${labels.length} exercises solved`),
        ...(solved ? [button("Start again", forget, "quiet")] : []),
      );
    }
    for (const link of document.querySelectorAll(".bd-sidenav a.reference.internal")) {
      const { solved, of } = recall(pageName(link.href));
      link.querySelector(".score")?.remove();
      if (solved) link.append(make("span", { className: "score" }, solved === of ? "✓" : `${solved}/${of}`));
    }
    dispatchEvent(new Event("tickcap:progress"));
  }

  function forget() {
    if (!confirm("Erase your answers and your code on this page?")) return;
    for (const { key } of [...tasks, ...choices]) remember(key, null);
    location.reload();
  }

  function solve(task) {
    remember(task.key, { solved: true });
    showProgress();
  }

  // An answer that is spoken has no check, so the reader says when it is done.
  function tick(task) {
    const box = make("input", { type: "checkbox", checked: !!recall(task.key).solved, autocomplete: "off" });
    box.onchange = () => (remember(task.key, { solved: box.checked }), showProgress());
    task.element.append(make("label", {}, box, " Mark as done"));
  }

  // A quiz's choices stay open. Each is known by its words, since another seed may move it.
  const choices = [...document.querySelectorAll(".quiz details")].map((element) => {
    const words = `${element.parentElement.firstChild.textContent} ${element.firstChild.textContent}`;
    const key = `${PAGE}:quiz:${words}`;
    element.open = !!recall(key).open;
    element.ontoggle = () => remember(key, { open: element.open });
    return { key };
  });

  // Numbers. The check's own bands say what each answer gets, so nothing is decided here.

  function numberBox(task) {
    const question = document.getElementById(task.label)?.textContent ?? "";
    const input = make("input", {
      value: recall(task.key).text ?? "", placeholder: "Your answer", autocomplete: "off", spellcheck: false,
      autocapitalize: "off", enterKeyHint: "done", ariaLabel: `Your answer to ${titleOf(task)} ${task.unit}`,
    });
    const verdict = make("p", { className: "verdict", role: "status" });

    function mark() {
      const text = input.value.trim(), value = readNumber(text, task.unit, `${question} ${task.note}`);
      const band = task.bands.find(([low, high]) => (low ?? -Infinity) <= value && value <= (high ?? Infinity));
      const right = band?.[2] === null;
      const read = `${value.toLocaleString("en", { maximumSignificantDigits: 12 })} ${task.unit}`.trim();
      const echo = +text === value ? "" : ` (Read as ${read}.)`;
      const words = band ? (band[2] ?? "Right.") + echo : `Give one number${task.unit && ` in ${task.unit}`}.`;
      verdict.replaceChildren(...prose(words));
      task.element.dataset.outcome = right ? "right" : "wrong";
      remember(task.key, { checked: true });
      if (right) solve(task);
    }

    input.oninput = () => {
      remember(task.key, { text: input.value, checked: false });
      verdict.textContent = task.element.dataset.outcome = "";
    };
    const onsubmit = (event) => (event.preventDefault(), mark());
    const unit = make("span", { className: "unit" }, task.note || task.unit);
    task.element.append(make("form", { onsubmit }, input, unit, make("button", {}, "Check")), verdict);
    if (input.value && recall(task.key).checked) mark();
  }

  // Code. One worker serves the page, and is made at the first Run. Stopping it is the only way out of a loop.

  let worker, kit, running, timer;

  function finish(outcome, words = "") {
    const task = running;
    running = null;
    clearTimeout(timer);
    task.element.dataset.outcome = outcome;
    task.run.textContent = "Run";
    task.output.ariaBusy = false;
    task.output.dispatchEvent(new Event("tickcap:output", { bubbles: true }));
    task.status.replaceChildren(...prose(words));
    if (outcome === "right") {
      remember(task.key, { right: task.editor.value });
      solve(task);
    } else if (outcome === "wrong") remember(task.key, { right: null });
  }

  function stop(outcome = "stopped", words = "Stopped.") {
    worker?.terminate();
    worker = null;
    if (running) finish(outcome, words);
  }

  function hear({ data: { kind, content } }) {
    const { output, status } = running;
    if (kind === "absent") stop("absent", NOT_LOADED);
    else if (kind === "crashed") stop("error", "Python itself stopped, perhaps from endless recursion or lack of memory.");
    else if (kind === "finished") finish(content, { right: "Right.", wrong: "Not yet.", error: "An error.", done: "Done." }[content]);
    else if (kind === "started") {
      status.textContent = "Running…";
      timer = setTimeout(stop, 1000 * MAX_SECONDS, "stopped", `Stopped after ${MAX_SECONDS} seconds. Does a loop never end?`);
    } else if (kind === "html") output.append(make("div", { className: "text_html", innerHTML: content }));
    else if (kind === "text" && output.lastChild?.className === "text") output.lastChild.append(content);
    else output.append(make("pre", { className: kind }, content));
    if (kind === "finished" && /^(Right\.\s*)+$/.test(output.textContent)) output.replaceChildren();
  }

  async function run(task) {
    if (running) stop();
    const turn = (running = { ...task });
    task.element.dataset.outcome = "running";
    task.run.textContent = "Stop";
    task.output.replaceChildren();
    task.output.ariaBusy = true; // a screen reader then says the result once, when it is whole
    task.status.textContent = worker ? "Running…" : "Loading Python…";
    if (location.protocol === "file:") return finish("absent", NO_RUNTIME);
    try {
      kit ??= await (await fetch(new URL(`exercises/${PAGE}.json`, STATIC), { cache: "no-cache" })).json();
    } catch {
      return running === turn && finish("absent", NOT_LOADED);
    }
    if (running !== turn) return;
    worker ??= Object.assign(new Worker(new URL("worker.js", STATIC), { type: "module" }), {
      onmessage: (event) => event.target === worker && running && hear(event),
      onerror: () => stop("absent", NOT_LOADED),
    });
    const givens = Object.entries(kit.tasks[task.id].givens).map(([name, at]) => [name, kit.givens[at]]);
    const usable = (other) => other.kind === "code" || other.kind === task.kind;
    const before = task.kind === "playground" ? [] : tasks.slice(0, tasks.indexOf(task)).filter(usable);
    worker.postMessage({
      code: task.editor.value,
      check: task.check ?? "",
      givens: Object.fromEntries(givens),
      earlier: before.filter((other) => other.editor).map((other) => other.editor.value),
    });
  }

  // Tab indents, and Escape and then Tab leaves. Enter keeps the indentation, and Ctrl+Enter runs.
  function keys(task) {
    const { editor } = task;
    const type = (text) => document.execCommand(text ? "insertText" : "delete", false, text); // keeps Undo
    let leaving = false;
    editor.onkeydown = (event) => {
      const { selectionStart: from, selectionEnd: to, value } = editor;
      const start = value.slice(0, from).lastIndexOf("\n") + 1, line = value.slice(start, from);
      const escaped = leaving;
      if (event.key !== "Shift") leaving = event.key === "Escape";
      if (event.isComposing) return;
      if (event.key === "Enter" && (event.ctrlKey || event.metaKey || event.shiftKey)) task.run.click();
      else if (event.key === "Enter") type(`\n${/^ */.exec(line)[0]}${/:\s*$/.test(line) ? "    " : ""}`);
      else if (event.key === "Backspace" && from === to && /^( {4})+$/.test(line)) {
        editor.selectionStart -= 4;
        type("");
      } else if (event.key === "Tab" && !escaped && from === to && !event.shiftKey) type("    ");
      else if (event.key === "Tab" && !escaped) {
        const end = `${value}\n`.indexOf("\n", Math.max(from, to - 1)), lines = value.slice(start, end);
        const moved = event.shiftKey ? lines.replace(/^ {1,4}/gm, "") : lines.replace(/^/gm, "    ");
        editor.setSelectionRange(start, end);
        if (moved !== lines) type(moved);
        editor.setSelectionRange(from === to ? start + moved.length : start, start + moved.length);
      } else return;
      event.preventDefault();
    };
  }

  // A playground's lines of the form `name = 5  # Label (unit), 0 to 10` are also fields. The code is the one truth.
  const setting = (name) => new RegExp(`^(${name} = )(-?[\\d_.]+(?:e[-+]?\\d+)?|"[^"\\n]*")( +# *(.+))$`, "gm");

  function field(task, [, head, first, , label]) {
    const name = head.split(" ")[0], isText = first[0] === '"';
    const [, words, low, high] = /^(.*?)(?:, (\S+) to (\S+))?$/.exec(label);
    const unit = /\((.+)\)/.exec(words)?.[1];
    const fault = make("span", { className: "fault", id: `${task.id}-${name}`, role: "status" });
    const input = make("input", { name, autocomplete: "off", spellcheck: false, autocapitalize: "off" });
    input.setAttribute("aria-describedby", fault.id);
    const inCode = () => setting(name).exec(task.editor.value)?.[2];
    let before; // what the code said when this typing began

    function read(text) {
      if (isText) return JSON.stringify(text.replace(/["\\]/g, ""));
      const value = readNumber(text, unit ?? (text.includes("%") ? "" : words), words);
      return value < readNumber(low ?? "") || value > readNumber(high ?? "") ? NaN : value;
    }
    function complain(sentence) {
      fault.textContent = sentence;
      input.ariaInvalid = !!sentence;
    }

    input.onfocus = () => (before = inCode());
    input.oninput = () => {
      const value = read(input.value), bad = Number.isNaN(value);
      complain(bad ? `Give one number${low ? ` from ${low} to ${high}` : ""}${unit ? `, in ${unit}` : ""}.` : "");
      // Text that cannot be read leaves nothing behind, not even "84 m" on the way to "84 miles".
      const written = bad ? before : value === readNumber(first) ? first : value;
      task.editor.value = task.editor.value.replace(setting(name), (_, left, __, right) => left + written + right);
      task.edited();
    };
    const follow = () => {
      Object.assign(input, { disabled: !inCode(), value: inCode()?.replace(/^"|"$/g, "") ?? "" });
      complain("");
    };
    task.editor.addEventListener("input", follow);
    follow();
    return make("div", {}, make("label", {}, words[0].toUpperCase() + words.slice(1), input), fault);
  }

  function codeEditor(task) {
    const { element, kind } = task, cell = kind === "scratch" ? null : element.previousElementSibling;
    if (task.why) {
      const words = `${task.why} Download this page as a notebook, with the button at its top.`;
      return element.append(make("p", { className: "status" }, make("b", {}, "This one needs a notebook. "), ...prose(words)));
    }
    const editor = (task.editor = make("textarea", {
      value: recall(task.key).text ?? task.stub, wrap: "off", spellcheck: false, autocapitalize: "off", autocomplete: "off",
      placeholder: kind === "scratch" ? "# Work it out here, with the\n# names that the question uses." : "",
      ariaLabel: `Python code ${titleOf(task)}. Tab indents: press Escape and then Tab to leave.`,
    }));
    editor.setAttribute("autocorrect", "off");
    const built = [...(cell?.querySelector(".cell_output")?.children ?? [])]; // the stub's own result
    task.status = make("span", { className: "status", role: "status" });
    task.output = make("div", { className: "result cell_output", ariaLive: "polite" });
    const badField = () => element.querySelector("input[aria-invalid=true]");
    task.run = button("Run", () => (running?.id === task.id ? stop() : badField() ? badField().focus() : run(task)));

    // A result on view belongs to the inputs on view. Only a failure stays, marked, to be worked from.
    function show() {
      editor.rows = Math.min(40, Math.max(4, editor.value.split("\n").length + 1));
      let [outcome, words] = ["", ""];
      if (kind === "playground") {
        const asBuilt = editor.value === task.stub && !badField();
        task.output.replaceChildren(...(asBuilt ? built : []));
        if (!asBuilt) words = badField() ? "Correct the marked field." : "Press Run for the result.";
      } else if (editor.value === recall(task.key).right) {
        [outcome, words] = ["right", "Right."];
        task.output.replaceChildren();
      } else if (task.output.textContent) [outcome, words] = ["stale", "Below is the last run, before your change."];
      element.dataset.outcome = outcome;
      task.status.textContent = words;
    }
    editor.oninput = task.edited = () => {
      remember(task.key, { text: editor.value === task.stub ? null : editor.value });
      if (running?.id === task.id) stop();
      show();
    };
    const reset = () => {
      if (editor.value !== task.stub && kind !== "playground" && !confirm("Erase your code for this exercise?")) return;
      editor.value = task.stub;
      task.output.replaceChildren();
      editor.dispatchEvent(new Event("input"));
    };

    if (kind === "playground") {
      const fields = [...task.stub.matchAll(setting("\\w+"))].map((line) => field(task, line));
      const onsubmit = (event) => (event.preventDefault(), task.run.click());
      element.append(make("form", { className: "fields", onsubmit }, ...fields, make("button", { hidden: true })));
      editor.addEventListener("input", show); // again, now that the fields have followed the code
    }
    const folded = kind === "playground" && cell.matches(".tag_hide-input");
    element.append(
      folded ? make("details", {}, make("summary", {}, "Edit the code"), editor) : editor,
      ...(task.check ? [make("p", { className: "then" }, ...prose(`Marked by \`${task.check}\``))] : []),
      make("div", { className: "buttons" }, task.run, button("Reset", reset, "quiet"), task.status),
      task.output,
    );
    cell?.remove();
    keys(task);
    show();
  }

  for (const task of tasks) (({ number: numberBox, spoken: tick })[task.kind] ?? codeEditor)(task);
  if (marked.length) document.querySelector("article.bd-article h1").after(progress);
  showProgress();
  addEventListener("pageshow", showProgress);
  addEventListener("storage", (event) => event.key?.includes(".") && showProgress());
})();
