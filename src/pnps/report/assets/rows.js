// A row is identified by its rank: 0 has the highest score, and unreadable files come last.

const data = JSON.parse(getElement("data").textContent);
const { evaluation } = data;

async function decodeArray(encoded, ArrayType) {
  const text = atob(encoded);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  const stream = new Response(bytes).body.pipeThrough(new DecompressionStream("deflate"));
  return new ArrayType(await new Response(stream).arrayBuffer());
}

/** Returns a function from a row to its string. It decodes lazily, since there may be a million. */
async function decodeTextColumn({ text, lengths }) {
  const bytes = await decodeArray(text, Uint8Array);
  const ends = await decodeArray(lengths, Uint32Array);
  for (let i = 1; i < ends.length; i++) ends[i] += ends[i - 1];
  const decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  return (row) => decoder.decode(bytes.subarray(ends[row - 1] ?? 0, ends[row]));
}

const calibrationScores = await decodeArray(data.calibration, Float32Array);
const getPath = await decodeTextColumn(data.rows.paths);
const getError = await decodeTextColumn(data.rows.errors);
const allScores = await decodeArray(data.rows.scores, Float32Array);
const pValues = await decodeArray(data.rows.p_values, Float64Array);
const classPValues = await decodeArray(data.rows.class_p_values, Float64Array);
const confidences = await decodeArray(data.rows.confidences, Float32Array);
const labels = await decodeArray(data.rows.labels, Int32Array);
const truths = await decodeArray(data.rows.truths, Int32Array);
const setIndices = await decodeArray(data.rows.sets, Int32Array);

const scores = allScores.filter((score) => !Number.isNaN(score));
const readableRows = Uint32Array.from(scores.keys());
const createRange = (length) => Array.from({ length }, (_, index) => index);
const unreadableRows = createRange(allScores.length - scores.length).map((index) => scores.length + index);
/** In an evaluation, set 0 has the known images. Otherwise it has all images. */
const setNames = ["known", ...(evaluation?.sets.map((set) => set.name) ?? [])];

const initialStop = data.stops.find((stop) => stop.rate === data.rate);
const state = { stop: initialStop, selectedRows: [], selectedClasses: new Set() };

const getRule = (row, stop = state.stop) => stop.class_rules[labels[row]] ?? stop;
const isFlagged = (row, stop = state.stop) => scores[row] > getRule(row, stop).threshold;
const getDisplayName = (row) => getPath(row) || "(in-memory image)";
const getClassName = (row) => data.classes[labels[row]];
const formatRate = (rate) => `${+(100 * rate).toPrecision(6)}%`;

function getPValue(row) {
  const rule = getRule(row);
  return rule.is_guaranteed ? (rule.has_class_p_values ? classPValues : pValues)[row] : null;
}

function getResult(row) {
  const isReadable = row < scores.length;
  const result = {
    path: getPath(row),
    label: getClassName(row),
    confidence: isReadable ? confidences[row] : null,
    unknown: isReadable ? isFlagged(row) : null,
    ood_score: scores[row],
    p_value: isReadable ? getPValue(row) : null,
    error: getError(row),
  };
  return evaluation ? { ...result, set: setNames[setIndices[row]], truth: data.classes[truths[row]] } : result;
}

/** Returns the total and the flagged count of `rows` for each of the `valueCount` values of `column`. */
function countRows(column, valueCount, rows = readableRows) {
  const counts = createRange(valueCount).map((index) => ({ index, total: 0, flagged: 0 }));
  for (const row of rows) {
    counts[column[row]].total++;
    if (isFlagged(row)) counts[column[row]].flagged++;
  }
  return counts;
}
