// Every page's script starts with this file: `render_page` joins its scripts into one module.

const getElement = (id) => document.getElementById(id);

/** Sets attributes and appends children. A string child becomes text, never markup. */
function populateElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else element.setAttribute(name, value);
  }
  element.append(...children.flat().filter((child) => child !== null && child !== false));
  return element;
}

const createElement = (tag, attributes = {}, ...children) =>
  populateElement(document.createElement(tag), attributes, children);

const formatInteger = (value) => Math.round(value).toLocaleString("en");
const formatCount = (count, noun) => `${formatInteger(count)} ${noun}${count === 1 ? "" : "s"}`;
// Ties round to even, as in Python.
const formatDecimal = new Intl.NumberFormat("en", { minimumFractionDigits: 1, maximumFractionDigits: 1, roundingMode: "halfEven" }).format;
const formatPercent = (fraction) => `${formatDecimal(100 * fraction)}%`;
const formatSignificant = (value) => String(Number(value.toPrecision(3)));

function createStatusBadge(unknown) {
  const status = unknown ? "unknown" : "known";
  return createElement("span", { class: `badge ${status}` }, status);
}

/** Returns a description list of a result row, followed by the [name, value] `extraFields`. */
function createFieldList(row, extraFields = []) {
  const fields = [
    [row.unknown ? "Nearest class" : "Class", row.label],
    ["Confidence", formatPercent(row.confidence)],
    ["Score", row.ood_score.toFixed(2)],
    ["p-value", row.p_value === null ? "too few calibration images" : formatSignificant(row.p_value)],
    ...extraFields,
  ];
  const cells = fields.flatMap(([name, value]) => [createElement("dt", {}, name), createElement("dd", {}, value)]);
  return createElement("dl", { class: "fields" }, cells);
}
