// Sphinx finds the pages that have the words. This respells the query as the book does, and puts
// first the page that teaches it. PROSE comes from book/glue/search.py.
(() => {
  const BRITISH = [
    [/([iy])z(?=e|ing|a)/, "$1s"], // normalize
    [/or(?=$|s|ed|ing|it|h|a)/, "our"], // behavior
    [/er(?=s?$)/, "re"], // fiber
    [/ense/, "ence"], // license
    [/l(?=ed|ing)/, "ll"], // canceled
    [/og(?=s?$)/, "ogue"], // catalog
    [/^gray/, "grey"],
  ];
  const count = (text, pattern) => text.match(pattern)?.length ?? 0;
  const book = Object.values(PROSE).map((page) => page.text).join("\n");
  const uses = (word) => count(book, new RegExp(`\\b${word.toLowerCase()}`, "g"));

  // A word keeps its spelling unless the book prefers another. So "size" stays, and so does "for".
  const respelt = (word) =>
    BRITISH.map((rule) => word.toLowerCase().replace(...rule)).reduce((a, b) => (uses(b) > uses(a) ? b : a), word);
  const query = (new URLSearchParams(location.search).get("q") ?? "").replace(/[a-z]{4,}/gi, respelt);
  history.replaceState(history.state, "", `?${new URLSearchParams({ q: query })}`);

  const words = query.toLowerCase().match(/[\p{L}\d_]+/gu) ?? [];
  const phrase = new RegExp(`\\b${words.map((word) => word.replace(/(?<=.{3})s$/, "")).join("s?[ -]")}`, "g");

  // Sphinx gives 5 for a word in the text and 15 for one in a heading, however often it is used.
  Scorer.score = ([page, , anchor, , score]) => {
    if (anchor && page === "book/glossary") return score;
    const { headings, defined, text } = PROSE[page];
    const inTenThousandLetters = (1e4 * count(text, phrase)) / Math.max(text.length, 1e4);
    const taught = 15 * !!count(defined, phrase) + 10 * !!count(headings, phrase);
    return score / 2 + taught + 10 * Math.log2(1 + inTenThousandLetters);
  };
})();
