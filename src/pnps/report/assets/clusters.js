// The review of the clusters. Neither the slider nor the filters change it.

/** The entry with no suggested name has the noise points. `parts` are the clusters merged into one. */
const clusters = await Promise.all(
  (data.clusters ?? []).map(async ({ name, rows }, index) => ({
    id: name ? index + 1 : -1,
    title: name ? `Cluster ${index + 1}` : "Not clustered",
    name,
    rows: Array.from(await decodeArray(rows, Int32Array)),
    parts: [],
    isDropped: false,
  })),
);
const deselectedRows = new Set();

const getClusterRows = (cluster) => [cluster.rows, ...cluster.parts.map(getClusterRows)].flat();
const getSelectedRows = (cluster) => getClusterRows(cluster).filter((row) => !deselectedRows.has(row));
const listVisibleClusters = () => clusters.filter((cluster) => !cluster.card.hidden);
const listAddedClusters = () => listVisibleClusters().filter((cluster) => cluster.name && !cluster.isDropped && getSelectedRows(cluster).length);

/** Follows `get_label_key`: `pnps add` rejects a table with two spellings of one name. */
function getLabelKey(name) {
  const key = name.normalize("NFKC").replace(/\s+/g, " ").replace(/\.+$/, "");
  return key.length > 1 ? key.toUpperCase() : key;
}
const knownNames = new Map(data.classes.map((name) => [getLabelKey(name), name]));
const findFirstNamesake = (cluster) => listAddedClusters().find((other) => getLabelKey(other.name) === getLabelKey(cluster.name));
const resolveLabel = (cluster) =>
  data.classes.includes(cluster.name) ? cluster.name : (knownNames.get(getLabelKey(cluster.name)) ?? findFirstNamesake(cluster).name);

function describeCluster(cluster) {
  const [selectedCount, rowCount] = [getSelectedRows(cluster).length, getClusterRows(cluster).length];
  const count = (selectedCount < rowCount ? `${formatInteger(selectedCount)} of ` : "") + formatCount(rowCount, "image");
  if (cluster.isDropped) return `${count}, dropped`;
  if (!cluster.name || !selectedCount) return `${count}, not added`;
  if (knownNames.has(getLabelKey(cluster.name))) return `${count}, added to a known class`;
  const namesake = findFirstNamesake(cluster);
  return namesake === cluster ? count : `${count}, in one class with ${namesake.title.toLowerCase()}`;
}

function updateReview() {
  for (const cluster of listVisibleClusters()) {
    const getPart = (selector) => cluster.card.querySelector(selector);
    getPart(".status").textContent = describeCluster(cluster);
    getPart(".drop").textContent = cluster.isDropped ? "Restore" : "Drop";
    getPart(".members").hidden = cluster.isDropped;
    getPart(".unmerge").hidden = !cluster.parts.length;
    getPart(".merge").hidden = !listMergeTargets(cluster).length;
  }
  const added = listAddedClusters();
  const imageCount = added.reduce((sum, cluster) => sum + getSelectedRows(cluster).length, 0);
  // Each edit gives a new file name, so that the command never refers to an earlier download.
  const fileName = `labels-${Date.now().toString(36)}.csv`;
  getElement("add-command").textContent = `${data.command} ${fileName}`;
  getElement("download-labels").textContent = `Download ${formatCount(imageCount, "label")}`;
  getElement("download-labels").disabled = !imageCount;
  getElement("download-labels").onclick = () => downloadCsv(fileName, added.flatMap(buildLabelRecords));
}

function buildLabelRecords(cluster) {
  const label = resolveLabel(cluster);
  return getSelectedRows(cluster).map((row) => ({ path: getPath(row), label, cluster_id: cluster.id, ood_score: scores[row] }));
}

function createSelectableTile(row) {
  const onchange = () => {
    if (!deselectedRows.delete(row)) deselectedRows.add(row);
    updateReview();
  };
  const checkbox = createElement("input", { type: "checkbox", "aria-label": `Include ${getPath(row)}`, onchange });
  checkbox.checked = !deselectedRows.has(row);
  return createElement("div", { class: "selectable" }, createTile(row, `near ${getClassName(row)}`, undefined, initialStop), checkbox);
}

function drawClusterTiles(cluster) {
  const tiles = createElement("div", { class: "tiles" });
  const paginator = createPaginator(tiles, getClusterRows(cluster), FIRST_PAGE_SIZE, createSelectableTile);
  cluster.card.querySelector(".members").replaceChildren(tiles, paginator);
}

const listMergeTargets = (cluster) => listVisibleClusters().filter((other) => other !== cluster && other.id > 0 && !other.isDropped);

/** Merges `source` into `target`, or undoes that. The focus moves to the card that results. */
function setMerged(source, target, isMerged) {
  target.parts = isMerged ? [...target.parts, source] : target.parts.filter((part) => part !== source);
  source.card.hidden = isMerged;
  drawClusterTiles(target);
  updateReview();
  (isMerged ? target : source).card.querySelector(".name").focus();
}

function openMergeDialog(source) {
  const viewer = getElement("viewer");
  const buttons = listMergeTargets(source).map((target) =>
    createButton(`${target.title}: ${target.name}`, () => {
      viewer.close();
      setMerged(source, target, true);
    }),
  );
  const title = createElement("h3", {}, `Merge “${source.name || source.title}” into`);
  const heading = createElement("div", { class: "heading" }, title, createButton("Cancel", () => viewer.close()));
  viewer.replaceChildren(createElement("div", { class: "stack" }, heading, buttons));
  viewer.showModal();
}

function createClusterCard(cluster) {
  const card = getElement("cluster-template").content.firstElementChild.cloneNode(true);
  const getPart = (selector) => card.querySelector(selector);
  card.setAttribute("aria-label", cluster.title);
  getPart("label span").textContent = cluster.title;
  getPart(".name").value = cluster.name;
  getPart(".name").oninput = ({ target }) => {
    cluster.name = target.value.trim();
    updateReview();
  };
  getPart(".drop").onclick = () => {
    cluster.isDropped = !cluster.isDropped;
    updateReview();
  };
  getPart(".merge").onclick = () => openMergeDialog(cluster);
  getPart(".unmerge").onclick = () => setMerged(cluster.parts.at(-1), cluster, false);
  return card;
}

function drawClusters() {
  for (const cluster of clusters) {
    cluster.card = createClusterCard(cluster);
    drawClusterTiles(cluster);
  }
  getElement("clusters").replaceChildren(...clusters.map((cluster) => cluster.card));
  getElement("class-names").append(...data.classes.map((value) => createElement("option", { value })));
  const rowCount = clusters.reduce((sum, cluster) => sum + cluster.rows.length, 0);
  const flaggedCount = readableRows.filter((row) => isFlagged(row, initialStop)).length;
  const scope = `${formatCount(flaggedCount, "image")} flagged at ${formatRate(data.rate)}`;
  getElement("cluster-scope").textContent =
    rowCount < flaggedCount ? `From ${formatInteger(rowCount)} of the ${scope}; pnps discover clusters all of them.` : `From the ${scope}.`;
  updateReview();
}
