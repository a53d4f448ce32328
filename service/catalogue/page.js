"use strict";
// Whatever a registry says goes in through make(), as text. The page's policy refuses innerHTML and its like.

const PAGE = 100, WORKERS_EVERY = 2000, TYPING = 80;
const BASE = new URL(".", location.href).href;
const TOKEN = `kerndex token ${BASE}`;
const $ = (id) => document.getElementById(id);

function make(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children.flat()) if (child) node.append(child);
  return node;
}

function table(heads, rows) {
  const row = (tag) => (cells) => make("tr", {}, cells.map((cell) => make(tag, {}, cell)));
  const parts = [make("thead", {}, row("th")(heads)), make("tbody", {}, rows.map(row("td")))];
  return make("div", { className: "wide" }, make("table", {}, parts));
}

const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 3);
  return `${(bytes / 1024 ** power).toFixed(power ? 1 : 0)}\u00a0${["B", "KiB", "MiB", "GiB"][power]}`;
}

function tell(trouble) {
  $("trouble").textContent = trouble ?? "";
  $("trouble").hidden = !trouble;
}

// A later request on a line cancels the one before, so that a slow answer never replaces a newer one.
const lines = {};
async function ask(line, path, query = {}) {
  lines[line]?.abort();
  const { signal } = (lines[line] = new AbortController());
  const token = sessionStorage.getItem(TOKEN);
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  const response = await fetch(`${BASE}${path}?${new URLSearchParams(query)}`, { headers, signal });
  if (response.ok) return response.json();
  if (response.status === 401) askForToken(token ? "That is not this server's token." : "");
  const problem = await response.json().catch(() => ({}));
  throw new Error(problem.detail ?? `The server answered ${response.status}.`);
}

function askForToken(complaint) {
  if (!$("door").hidden) return;
  sessionStorage.removeItem(TOKEN);
  $("panes").hidden = $("forget").hidden = true;
  $("door").hidden = false;
  $("summary").textContent = $("crew").textContent = "";
  $("wrong").textContent = complaint;
  $("token").focus();
}

const explain = (error) => (error instanceof TypeError ? "The server does not answer." : error.message);
const isMoot = (error) => error.name === "AbortError" || !$("door").hidden;

let following = null, isListed = false;

async function search(after = "") {
  try {
    const q = $("search").value.trim();
    const page = await ask("search", "v1/search", { q, after, limit: PAGE });
    if (!after) {
      $("results").replaceChildren();
      $("found").scrollTop = 0;
    }
    for (const key of page.kernels) {
      const name = `${key.target}.v${key.version}`, last = $("results").lastChild?.firstChild;
      if (last?.firstChild.textContent === name) {
        last.lastChild.append(` · ${key.format}`);
      } else {
        const parts = [make("span", { className: "name" }, name), make("span", { className: "faint" }, key.format)];
        $("results").append(make("li", {}, make("a", { href: `#${name}` }, parts)));
      }
    }
    $("more").hidden = !(following = page.next);
    $("nothing").textContent = q ? "No kernel matches." : "There are no kernels yet.";
    isListed = true;
  } catch (error) {
    if (isMoot(error)) return;
    $("results").replaceChildren();
    $("more").hidden = true;
    $("nothing").textContent = explain(error);
    isListed = false;
  }
  $("nothing").hidden = $("results").hasChildNodes();
  markChosen();
}

function markChosen() {
  for (const link of $("results").querySelectorAll("a")) link.ariaCurrent = link.hash === location.hash ? "page" : null;
}

function snippet([title, text]) {
  const code = make("pre", {}, text);
  async function onclick() {
    // Browsers keep the clipboard from pages on plain HTTP, where the older way still works.
    getSelection().selectAllChildren(code);
    const isCopied = await navigator.clipboard?.writeText(text).then(() => true, () => false);
    this.textContent = isCopied || document.execCommand("copy") ? "Copied" : "Selected";
    setTimeout(() => (this.textContent = "Copy"), 1500);
  }
  return make("figure", {}, make("figcaption", {}, title, make("button", { type: "button", onclick }, "Copy")), code);
}

function variant(record) {
  const axes = (part) => (record[part]?.length ? `${part} ${record[part].join(", ")}` : "");
  const launch = [axes("grid"), axes("block"), axes("cluster"), record.shared && `shared ${record.shared}`];
  const needs = [
    ...Object.values(record.requires ?? {}).flat(),
    ...Object.entries(record.align ?? {}).map(([name, bytes]) => `${name} aligned to ${bytes}`),
    record.ptx_version && `PTX ${record.ptx_version}`,
    record.cuda_version && `CUDA ${record.cuda_version}`,
  ];
  const digest = (hex) => make("div", { className: "digest", title: hex }, hex);
  const text = (parts) => parts.filter(Boolean).join("\n");
  const signers = record.signers.map(digest);
  const entry = text([record.entry, ...(record.static ?? [])]);
  return [record.format, record.arch, size(record.size), entry, text(launch), text(needs), digest(record.sha256), signers];
}

function describe({ versions, bounds, artifacts, withheld, snippets }) {
  const [first] = artifacts;
  const link = (version, index) => {
    const properties = { href: `#${first.target}.v${version}`, ariaCurrent: version === first.version ? "page" : null };
    return make("a", properties, `v${version}${index ? "" : " (latest)"}`);
  };
  const pairs = first.in_place?.map((pair) => pair.join(" and "));
  const given = (args) => Object.entries(args).map((pair) => pair.join(" = ")).join(", ");
  const stages = first.stages?.map(({ kernel, args }) => `${kernel}(${given(args)})`);
  const contract = { Arguments: first.args, Bounds: bounds, Where: first.where, "In place": pairs };
  const terms = Object.entries({ ...contract, Scratch: first.scratch, Stages: stages })
    .filter(([, values]) => values?.length)
    .flatMap(([name, values]) => [make("dt", {}, name), make("dd", {}, values.join("\n"))]);
  return [
    make("h1", {}, `${first.target}.v${first.version}`),
    make("div", { className: "versions" }, versions.map(link)),
    first.doc && make("p", { className: "doc" }, first.doc),
    make("h2", {}, "Contract"),
    terms.length ? make("dl", {}, terms) : make("p", { className: "faint" }, "It takes no arguments."),
    make("h2", {}, "Variants"),
    table(["Format", "Arch", "Size", "Entry", "Launch", "Needs", "SHA-256", "Signed by"], artifacts.map(variant)),
    withheld.length && make("p", { className: "bad" }, `Not signed by a trusted key: ${withheld.join(", ")}`),
    make("h2", {}, "Use it"),
    ...Object.entries(snippets).map(snippet),
  ].filter(Boolean);
}

async function showKernel(isRefresh) {
  const name = location.hash.slice(1);
  lines.kernel?.abort();
  markChosen();
  try {
    const found = name && (await ask("kernel", `v1/catalogue/${encodeURIComponent(name)}`, { url: BASE }));
    $("kernel").replaceChildren(...(found ? describe(found) : []));
  } catch (error) {
    if (isMoot(error)) return;
    $("kernel").replaceChildren(make("h1", {}, name), make("p", { className: "bad" }, explain(error)));
  }
  document.title = name ? `${name} · kerndex` : "kerndex";
  $("kernel").hidden = !name;
  $("workers").hidden = Boolean(name);
  const chip = $("kernel").querySelector(".versions [aria-current]");
  if (chip) chip.parentNode.scrollTop = chip.offsetTop;
  if (isRefresh !== true) $("kernel").parentNode.scrollTop = 0;
}

let state = null, drawn = null;

async function showState() {
  try {
    const [summary, { workers }] = await Promise.all([ask("summary", "v1/catalogue"), ask("workers", "v1/workers")]);
    $("panes").hidden = false;
    $("forget").hidden = !sessionStorage.getItem(TOKEN);
    $("summary").textContent = `${summary.name} · ${count(summary.keys, "key")}`;
    tell(summary.refusal && `The file has changed, but the earlier one is still served: ${summary.refusal}`);
    const working = workers.filter((each) => ["busy", "connected"].includes(each.state)).length;
    $("crew").textContent = `${count(workers.length, "worker")}, ${working} in use`;
    const rows = workers.map((each) => [each.backend, each.state, each.device, each.node, String(each.pid)]);
    if (drawn !== (drawn = JSON.stringify(rows))) {
      $("workers").replaceChildren(make("h2", {}, "Workers"), table(["Backend", "State", "Device", "Node", "PID"], rows));
    }
    const hasChanged = state !== null && state !== `${summary.state} ${summary.keys}`;
    if (state !== null && (!isListed || (hasChanged && !$("found").scrollTop))) search();
    if (hasChanged) showKernel(true);
    state = `${summary.state} ${summary.keys}`;
  } catch (error) {
    if (isMoot(error)) return;
    tell(explain(error));
    $("crew").textContent = drawn = "";
    $("workers").replaceChildren();
  }
}

function begin() {
  $("door").hidden = true;
  showState().then(() => {
    if (!$("door").hidden) return;
    search();
    showKernel();
    if (!location.hash) $("search").focus();
  });
}

let typing;
$("search").oninput = () => {
  clearTimeout(typing);
  typing = setTimeout(search, TYPING);
};
$("search").onkeydown = async (event) => {
  if (event.key !== "Enter") return;
  clearTimeout(typing);
  await search();
  $("results").querySelector("a")?.click();
};
$("results").onclick = (event) => event.detail || document.querySelector("main").focus();
onkeydown = (event) => {
  const stops = [$("search"), ...$("results").querySelectorAll("a")], at = stops.indexOf(event.target);
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  const next = event.key === "/" && event.target.tagName !== "INPUT" ? stops[0] : at >= 0 && stops[at + step];
  if (!next) return;
  event.preventDefault();
  next.focus();
};
$("more").onclick = () => search(following);
$("forget").onclick = () => {
  sessionStorage.removeItem(TOKEN);
  location.reload();
};
$("door").onsubmit = (event) => {
  event.preventDefault();
  const token = $("token").value.trim();
  $("token").value = "";
  if (!/^[ -~]+$/.test(token)) {
    $("wrong").textContent = "A token is printable ASCII.";
    return;
  }
  sessionStorage.setItem(TOKEN, token);
  begin();
};
onhashchange = showKernel;
setInterval(() => $("door").hidden && !document.hidden && showState(), WORKERS_EVERY);
begin();
