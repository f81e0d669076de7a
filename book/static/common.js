// What exercises.js and questions.js share: making elements, and the reader's saved work.
const pageName = (url) => new URL(url).pathname.split("/").pop().replace(/\.html$/, "");
const PAGE = pageName(location.href);

function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

// What the reader has done stays in this browser. Where storage is refused, it lasts for the visit.
const unsaved = new Map();

function recall(key) {
  try {
    return unsaved.get(key) ?? JSON.parse(localStorage.getItem(`tickcap:${key}`)) ?? {};
  } catch {
    return {};
  }
}

function remember(key, change) {
  const value = change ? { ...recall(key), ...change } : {};
  try {
    localStorage.setItem(`tickcap:${key}`, JSON.stringify(value));
  } catch {
    unsaved.set(key, value);
  }
}
