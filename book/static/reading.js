// What a reader on any screen needs: honest wrapping, tables that fit, landings and downloads.
(() => {
  const article = document.querySelector("article.bd-article") ?? document.createElement("article"); // none in Search
  const fits = (element) => element.scrollWidth <= element.clientWidth + 1;

  // A line of code that wraps continues to the right of its own indentation, behind a rule.
  function markLines(pre) {
    const lines = pre.innerHTML.replace(/\n$/, "").split("\n"), texts = pre.textContent.split("\n");
    const line = (text, at) => `<span class="line" style="--indent:${/^ */.exec(texts[at])[0].length}ch">${text}</span>`;
    pre.innerHTML = lines.map(line).join("\n");
    pre.classList.add("lines");
  }

  // Printed columns stay columns while the type can be read. Only then do they wrap.
  function fitPrinted(pre) {
    pre.style.fontSize = "";
    pre.classList.add("unwrapped");
    for (const size of [11, 10]) if (!fits(pre)) pre.style.fontSize = `${size}px`;
    if (fits(pre)) return;
    pre.style.fontSize = "";
    pre.classList.remove("unwrapped");
  }

  // A table that is too wide becomes a list of rows, each cell under its column's name.
  function fitTable(table) {
    const tooWide = () => table.offsetWidth > table.parentElement.clientWidth + 1;
    table.classList.remove("tight", "stacked");
    if (tooWide()) table.classList.add("tight");
    if (!tooWide()) return;
    const names = [...(table.tHead?.rows[0]?.cells ?? [])].map((cell) => cell.textContent.trim());
    for (const body of table.tBodies)
      for (const row of body.rows) [...row.cells].forEach((cell, at) => (cell.dataset.name = names[at] ?? ""));
    table.classList.replace("tight", "stacked");
  }

  function fit(within) {
    for (const pre of within.querySelectorAll("pre:not(.lines)")) markLines(pre);
    within.querySelectorAll(".cell_output pre, .highlight-text pre, .highlight-none pre").forEach(fitPrinted);
    within.querySelectorAll("table").forEach(fitTable);
  }

  let width;
  new ResizeObserver(() => {
    if (width !== (width = article.clientWidth)) requestAnimationFrame(() => fit(article));
  }).observe(article);
  fit(article);
  article.addEventListener("toggle", (event) => fit(event.target), true);
  article.addEventListener("tickcap:output", (event) => fit(event.target.parentElement));
  article.addEventListener("click", (event) => {
    const title = event.target.closest(".admonition-title");
    if (title) fit(title.parentElement);
  });

  // sphinx-togglebutton calls every button "Toggle hidden content". Each gets its own title, and its exercise's.
  addEventListener("load", () => {
    let exercise = "";
    for (const box of article.querySelectorAll("div.exercise, .admonition.toggle")) {
      const title = box.querySelector(".admonition-title"), words = title.textContent.replace(/\s+/g, " ").trim();
      if (box.matches(".exercise")) exercise = words;
      title.querySelector(".toggle-button")?.setAttribute("aria-label", box.matches(".hint, .solution") && exercise ? `${words} for ${exercise}` : words);
    }
  });

  // A search result carries its words, so that every result can land on them, in a new tab too.
  const results = document.getElementById("search-results");
  if (results)
    new MutationObserver(() => {
      for (const link of results.querySelectorAll("li > a:not([href*='?find='])")) {
        const url = new URL(link.href);
        url.search = new URLSearchParams({ find: new URLSearchParams(location.search).get("q") });
        link.href = url;
      }
      try {
        localStorage.removeItem("sphinx_highlight_terms"); // or Sphinx would mark the first result too
      } catch {}
    }).observe(results, { childList: true, subtree: true });

  function land(query) {
    const words = (query.toLowerCase().match(/[\p{L}\d_]+/gu) ?? []).filter((w) => !/^(an?|the|of|to|in|and|is)$/.test(w));
    if (!words.length) return;
    const stems = words.map((word) => word.replace(/(?<=\p{L}{4})(ing|ions?|ed|e?s|e|y)$/u, "")); // the index stems too
    const pattern = new RegExp(`(?<![\\p{L}\\d])(?:${stems.join("|")})[\\p{L}\\d]*`, "giu");
    const walker = document.createTreeWalker(article, NodeFilter.SHOW_TEXT), texts = [];
    while (walker.nextNode()) texts.push(walker.currentNode);
    for (const text of texts) {
      if (text.parentElement.closest("script, textarea, svg, .slider, .solved-so-far")) continue;
      for (const match of [...text.data.matchAll(pattern)].reverse()) {
        const range = new Range();
        range.setStart(text, match.index);
        range.setEnd(text, match.index + match[0].length);
        range.surroundContents(Object.assign(document.createElement("mark"), { className: "found" }));
      }
    }
    if (location.hash) return; // the result named its own section
    // The best passage has the most of the words, best as a phrase, and is not folded away.
    const score = (mark) => {
      const text = (mark.closest("p, li, td, dt, figcaption, h1, h2, h3, .line") ?? mark).textContent.toLowerCase();
      const folded = mark.closest("details:not([open]), .dropdown");
      return 2 * stems.filter((stem) => text.includes(stem)).length + 2 * text.includes(query.toLowerCase()) - 3 * !!folded;
    };
    const best = [...article.querySelectorAll("mark.found")].reduce((a, b) => (a && score(a) >= score(b) ? a : b), null);
    for (let outer = best; outer; outer = outer.parentElement) {
      outer.hidden = false; // by the interview page's filter
      if (outer.matches("details")) outer.open = true;
      if (outer.matches(".toggle-hidden")) outer.querySelector(".admonition-title").click();
    }
    best?.classList.add("best");
    best?.scrollIntoView({ block: "center", behavior: "instant" });
  }

  const query = new URLSearchParams(location.search).get("find");
  if (query) {
    history.replaceState(history.state, "", location.pathname + location.hash);
    const drawn = () => Promise.allSettled([...document.querySelectorAll("figure.slider")].map((s) => s.drawn));
    addEventListener("load", () => drawn().then(() => land(query)));
  }

  // From file://, a browser will not fetch or save a file. It will run a script, so each download has a twin.
  // A notebook installs the package from this site, whose address is known only now.
  const PACKAGE = new URL("tickcap.zip", document.currentScript.src).href.replaceAll("$", "%24");
  for (const link of document.querySelectorAll("a[href*='_sources/']"))
    link.addEventListener("click", (event) => {
      event.preventDefault();
      window.saveDownload = (text) => {
        const file = new Blob([text.replaceAll("./tickcap.zip", PACKAGE)], { type: "application/octet-stream" });
        make("a", { href: URL.createObjectURL(file), download: link.pathname.split("/").pop() }).click();
      };
      document.head.append(make("script", { src: `${link.href}.js` }));
    });
})();
