// Reads a number as people type it: 1,234.5, 1 234,5, 2e6, 3×10^8, 1.5k, $40, 0.7 ms, 250*8/3.
// readNumber(text, unit, question) is the number in that unit, or NaN. It may be followed by the
// question's own words, as in "160 TB a year".
const readNumber = (() => {
  const SCALES = {
    k: 1e3, thousand: 1e3, m: 1e6, mn: 1e6, million: 1e6, b: 1e9, bn: 1e9, billion: 1e9, trillion: 1e12,
  };
  const SHARES = { "%": 0.01, percent: 0.01, ppm: 1e-6 };
  const TIMES = { x: 1, "*": 1, times: 1, fold: 1 };
  const PERIODS = /^(second|minute|hour|day|week|month|year)$/;
  const SYNONYMS = {
    yr: "year", yrs: "year", annum: "year", yearly: "year", annually: "year", mo: "month", monthly: "month",
    daily: "day", sec: "second", msg: "message", msgs: "message",
  };
  const FAMILIES = [
    {
      ns: 1e-9, nanosecond: 1e-9, μs: 1e-6, us: 1e-6, microsecond: 1e-6, ms: 1e-3, millisecond: 1e-3,
      s: 1, sec: 1, second: 1, m: 60, min: 60, minute: 60, h: 3600, hr: 3600, hour: 3600,
      day: 86400, week: 604800,
    },
    { month: 1 / 12, quarter: 1 / 4, year: 1, decade: 10 },
    {
      bit: 1 / 8, b: 1, byte: 1, kb: 1e3, kilobyte: 1e3, mb: 1e6, megabyte: 1e6, gb: 1e9, gigabyte: 1e9,
      tb: 1e12, terabyte: 1e12, pb: 1e15, petabyte: 1e15,
    },
    { gigabit: 1e9, gbit: 1e9, gbps: 1e9, megabit: 1e6, mbit: 1e6, mbps: 1e6 },
    { $: 1, usd: 1, dollar: 1, cent: 0.01, "¢": 0.01 },
    SHARES,
    TIMES,
  ];
  const own = (table, key) => (Object.hasOwn(table, key) ? table[key] : undefined);
  const size = (table, word = "") => own(table, word) ?? own(table, word.replace(/(?<=..)s$/, "")); // "ms" is no plural
  const wordsOf = (text) =>
    text.normalize("NFKC").replace(/\b([GM])b\b/, "$1bit").toLowerCase().replace("per cent", "percent").replace("parts per million", "ppm")
      .replace(/\/\s*s\b/, " second").split(/[\s/,-]+/).filter((word) => word && !/^(a|an|per|each)$/.test(word))
      .map((word) => own(SYNONYMS, word) ?? word);

  // Digits with separators. A lone comma is a decimal point, unless three digits follow it.
  function digits(text) {
    if (/^[1-9]\d{0,2}([, _']\d{3})+(\.\d*)?$/.test(text)) return +text.replace(/[, _']/g, "");
    if (/^[1-9]\d{0,2}([. ]\d{3})+,\d+$|^[1-9]\d{0,2}(\.\d{3}){2,}$|^\d+,\d+$/.test(text))
      return +text.replace(/[. ]/g, "").replace(",", ".");
    return +text;
  }

  // Sums, products, powers and brackets. Returns the value and the text that is left over.
  function arithmetic(rest) {
    const take = (pattern) => {
      const match = pattern.exec((rest = rest.trimStart()));
      rest = rest.slice(match?.[0].length ?? 0);
      return match;
    };
    const atom = () => {
      if (take(/^\(/)) return [sum(), NaN][take(/^\)/) ? 0 : 1];
      const match = take(/^(\.?\d(?:[.,_']?\d| \d{3}(?!\d))*\.?)(?:e([-+]?\d+))?/i);
      return match ? digits(match[1]) * 10 ** (match[2] ?? 0) : NaN;
    };
    const power = () => {
      const sign = take(/^[-+]/);
      if (sign) return (sign[0] === "-" ? -1 : 1) * power();
      const base = atom();
      return take(/^(\^|\*\*)/) ? base ** power() : base;
    };
    const product = () => {
      let value = power();
      for (let by; (by = take(/^[*x/](?=\s*[-\d.(])/)); ) value = by[0] === "/" ? value / power() : value * power();
      return value;
    };
    const sum = () => {
      let value = product();
      for (let by; (by = take(/^[-+](?=\s*[\d.(])/)); ) value += (by[0] === "-" ? -1 : 1) * product();
      return value;
    };
    return [sum(), rest];
  }

  return (text, unit = "", question = "") => {
    text = text.replace(/[⁻⁰¹²³⁴-⁹]+/g, "^$&").normalize("NFKC").replace(/[−–]/g, "-").replace(/[×·]/g, "*")
      .replace(/÷/g, "/").replace(/’/g, "'").replace(/^\s*(about|roughly|[~≈=])?\s*/i, "").replace(/(?<=[a-z%])\.$/i, "")
      .replace(/^(?:US\$|USD|\$)(.*)/i, /^cent/.test(unit) ? "$1 USD" : "$1");
    if (text.length > 200 || /[-/]\s*$/.test(text)) return NaN;
    let [value, rest] = arithmetic(text);
    const typed = wordsOf(rest), wanted = wordsOf(unit);
    const family = () => FAMILIES.find((table) => size(table, typed[0]) && size(table, wanted[0]));
    const scaled = wanted[0]?.length > 2 && size(SCALES, wanted[0]) ? size(SCALES, wanted.shift()) : 1;
    if (!family() && size(SCALES, typed[0])) value *= size(SCALES, typed.shift()) / scaled;
    const converted = family();
    if (converted) value *= size(converted, typed.shift()) / size(converted, wanted[0]);
    else if (!unit && size(SHARES, typed[0])) value *= size(SHARES, typed.shift());

    // Any other word must be the unit's own, or one of the question's that cannot change the number.
    const singular = (word) => word.replace(/s$/, "");
    const among = (words, word) => words.map(singular).includes(singular(word));
    const asked = wordsOf(question.replace(/[^\p{L}]+/gu, " "));
    const isUnit = (word) => [SCALES, ...FAMILIES].some((table) => size(table, word));
    const harmless = (word) => {
      if (PERIODS.test(word)) return among(asked, word) && !wanted.some((w) => PERIODS.test(singular(w)));
      if (size(TIMES, word)) return !wanted.some((w) => isUnit(w) && !PERIODS.test(w)); // a count of times
      if (/^(usd|dollars?)$/.test(word)) return among(wanted, "usd");
      return !isUnit(word) && (among(asked, word) || (!unit && /^[a-z]+$/.test(word)));
    };
    const stray = (word) => !among(wanted, word) && !harmless(word);
    return typed.some(stray) || !Number.isFinite(value) ? NaN : +value.toPrecision(15);
  };
})();
