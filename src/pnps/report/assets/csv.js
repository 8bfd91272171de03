// The cells follow pnps.results.writers, and a test compares the two.

// biome-ignore lint/suspicious/noControlCharactersInRegex: Python's \s includes these.
const FORMULA_PATTERN = /^([\s\x1c-\x1f\x85]*[=+\-@＝＋－＠].|'+[\s\x1c-\x1f\x85]*[=+\-@＝＋－＠]|[\t\r\n])/s;
const NUMBER_PATTERN = /^[+-]\d+(\.\d+)?$/;
const QUOTING_PATTERN = /[,;"\t\r\n]|^ /;

/** Returns the number with the fewest digits that equals `value` as a float32. */
function shortenFloat32(value) {
  const candidates = [6, 7, 8, 9].map((digitCount) => Number(Math.fround(value).toPrecision(digitCount)));
  return candidates.find((candidate) => Math.fround(candidate) === Math.fround(value));
}

function formatCsvCell([column, cell]) {
  if (typeof cell === "number") return shortenFloat32(cell);
  if (typeof cell !== "string") return cell ?? "";
  if (FORMULA_PATTERN.test(cell) && !NUMBER_PATTERN.test(cell)) cell = (column === "path" ? "./" : "'") + cell;
  return QUOTING_PATTERN.test(cell) ? `"${cell.replaceAll('"', '""')}"` : cell;
}

function downloadCsv(fileName, records) {
  const lines = records.map((record) => `${Object.entries(record).map(formatCsvCell)}\n`);
  const href = URL.createObjectURL(new Blob([`${Object.keys(records[0])}\n`, lines.join("")], { type: "text/csv" }));
  createElement("a", { href, download: fileName }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
