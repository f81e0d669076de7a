// A page of interview questions: each becomes a row that opens, and a filter chooses among them.
// A question is an exercise whose last paragraph begins "*Medium · a role, another role ·*".
(() => {
  const LEVELS = ["Easy", "Medium", "Hard"];
  const home = document.getElementById(`${PAGE}-choose`)?.closest("section");
  if (!home) return;

  function question(exercise) {
    const tags = [...exercise.querySelectorAll("p")].at(-1).querySelector("em")?.textContent ?? "";
    const [level, roles] = tags.split("·").map((part) => part.trim());
    if (!LEVELS.includes(level)) return [];
    const title = /\((.*)\)/s.exec(exercise.querySelector(".admonition-title").textContent)[1];
    const parts = [exercise];
    for (let next = exercise; (next = next.nextElementSibling) && !next.matches("div.exercise, section"); ) parts.push(next);
    const row = make("details", { className: "question" });
    exercise.before(row);
    row.append(make("summary", {}, make("span", {}, title), make("span", { className: "level" }, level)), ...parts);
    if (!row.querySelector(".task:not(.elsewhere)")) {
      const spoken = make("div", { className: "task spoken" });
      spoken.dataset.task = JSON.stringify({ kind: "spoken", label: exercise.id, id: `${exercise.id}.spoken` });
      row.append(spoken);
    }
    return { row, exercise, Role: roles.split(/,\s+/), Difficulty: [level], Kind: [title.split(":")[0]] };
  }
  const questions = [...document.querySelectorAll("div.exercise")].flatMap(question);

  const key = `${PAGE}:filter`, saved = recall(key);
  const menus = ["Role", "Difficulty", "Kind"].map((name) => {
    const values = name === "Difficulty" ? LEVELS : [...new Set(questions.flatMap((q) => q[name]))].sort(Intl.Collator().compare);
    const options = values.map((value) => new Option(value[0].toUpperCase() + value.slice(1), value, false, saved[name] === value));
    return make("select", { name }, new Option("Any", ""), ...options);
  });
  const undone = make("input", { type: "checkbox", checked: !!saved.undone });
  const tally = make("p", { role: "status" });

  // A question that is open stays in view, so that it does not vanish at the moment it is done.
  function filter() {
    const wanted = (q) =>
      menus.every(({ name, value }) => !value || q[name].includes(value)) &&
      !(undone.checked && q.exercise.matches(".solved"));
    for (const q of questions) q.row.hidden = !wanted(q) && !q.row.open;
    for (const section of new Set(questions.map((q) => q.row.parentElement)))
      section.hidden = section !== home && !section.querySelector(".question:not([hidden])");
    tally.textContent = `${questions.filter(wanted).length} of ${questions.length} questions`;
  }

  function onchange() {
    remember(key, { undone: undone.checked, ...Object.fromEntries(menus.map((menu) => [menu.name, menu.value])) });
    for (const { row } of questions) row.open = false;
    filter();
  }

  // A link opens its question or its section, whatever the filter says.
  function reveal(hash) {
    const target = document.getElementById(hash.slice(1)), row = target?.closest(".question");
    if (row) row.open = true;
    filter();
    for (let outer = target; outer; outer = outer.parentElement) outer.hidden = false;
    (row ?? target)?.scrollIntoView({ behavior: "instant" });
  }

  const labelled = menus.map((menu) => make("label", {}, menu.name, menu));
  home.append(make("form", { className: "filter", autocomplete: "off", onchange }, ...labelled, make("label", {}, undone, " Not yet done"), tally));
  for (const { row } of questions) row.addEventListener("toggle", () => row.open || filter());
  addEventListener("tickcap:progress", filter);
  for (const event of ["load", "hashchange"]) addEventListener(event, () => reveal(location.hash));
  addEventListener("click", ({ target }) => target.closest("a")?.href === location.href && reveal(location.hash));
})();
