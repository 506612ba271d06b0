// The Markdown that models write, as DOM nodes. Nothing is ever parsed as HTML, so a model's text stays text, and an
// image is only a link, since loading it would send its address to a stranger.

const MAX_DEPTH = 12; // of lists, quotes and emphasis; what lies deeper is shown as it was written

function element(tag, properties = {}, children = []) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children) node.append(child);
  return node;
}

function copyButton(text) {
  // Browsers give the clipboard only to pages on localhost or HTTPS.
  const button = element("button", { type: "button", hidden: !navigator.clipboard }, ["Copy"]);
  button.onclick = async () => {
    await navigator.clipboard.writeText(text());
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy"), 1200);
  };
  return button;
}

// ---- Within a line. Each repetition is bounded, so that markers which never close cannot make matching quadratic.

const INLINE = new RegExp(
  [
    /(?<math>\\\(.{1,500}?\\\)|\\\[[^]{1,1000}?\\\]|\$\$[^]{1,1000}?\$\$)/,
    /\\(?<escaped>[!-'*-/:-@\\^-`{-~])/,
    /(?<!`)(?<ticks>`{1,4})(?!`)(?<code>[^]{1,1000}?)(?<!`)\k<ticks>(?!`)/,
    /!?\[(?<label>[^\[\]]{0,300})\]\((?<target>(?:[^\s()]|\([^\s()]{0,100}\)){1,1000})(?: "[^"]{0,300}")?\)/,
    /(?<url>\bhttps?:\/\/(?:[^\s<>()`*]|\([^\s()]{0,100}\)){1,1000}(?<![.,;:!?'"\]]))/,
    /\*\*\*(?<both>[^\s*][^*]{0,1000}?)(?<!\s)\*\*\*/,
    /(?<!\w)\*\*(?![\s*])(?<strong>[^]{1,1000}?)(?<!\s)\*\*(?!\*)/,
    /(?<![\w*])\*(?![\s*])(?<em>(?:\*\*[^*]{1,300}\*\*|[^*]){1,1000}?)(?<!\s)\*(?![\w*])/,
    /(?<![\p{L}\p{N}_])_(?![\s_])(?<underscored>[^_]{1,1000})(?<!\s)_(?![\p{L}\p{N}_])/,
    /~~(?![\s~])(?<struck>[^~]{1,1000})(?<!\s)~~/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "gu",
);

function inline(text, depth) {
  return depth > MAX_DEPTH ? [text] : replaced(text, INLINE, (match) => span(match, depth + 1));
}

// The text, with a node from `make` in the place of each match.
function replaced(text, pattern, make) {
  const nodes = [];
  let at = 0;
  for (const match of text.matchAll(pattern)) {
    nodes.push(text.slice(at, match.index), make(match));
    at = match.index + match[0].length;
  }
  return [...nodes, text.slice(at)];
}

function span(match, depth) {
  const { escaped, code, label, target, url, both, strong, em, underscored, struck } = match.groups;
  if (escaped) return escaped;
  if (code) return element("code", {}, [code.replace(/^ (.+) $/s, "$1")]);
  if (url) return link(url, [url]);
  if (/^(https?:\/\/|mailto:)/i.test(target)) return link(target, label ? inline(label, depth) : [target]);
  if (both) return element("em", {}, [element("strong", {}, inline(both, depth))]);
  if (strong) return element("strong", {}, inline(strong, depth));
  if (em ?? underscored) return element("em", {}, inline(em ?? underscored, depth));
  if (struck) return element("del", {}, inline(struck, depth));
  return match[0]; // TeX, or a link that is not to the web
}

function link(href, children) {
  return element("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, children);
}

// ---- Code

const COMMENTS = [
  [/^(py|python|sh|bash|shell|zsh|ruby|yaml|yml|toml|r|make|makefile|dockerfile)$/i, /(?<!\S)#.*/],
  [/^(c|cpp|c\+\+|cuda|csharp|java|js|javascript|json|ts|typescript|go|rust|swift)$/i, /\/\/.*|\/\*[^]*?(\*\/|$)/],
];
const KEYWORDS = `as async await break case catch class const continue def do done elif else enum except export false
  False fi finally fn for from func function if impl import in lambda let match new None not null pub raise return
  static struct switch template then throw true True try using var void while with yield`.split(/\s+/);

function highlighted(code, language) {
  const [, comment] = COMMENTS.find(([names]) => names.test(language)) ?? [];
  if (!comment) return [code];
  const string = /"""[^]*?("""|$)|"(\\.|[^"\\\n]){0,500}"|'(\\.|[^'\\\n]){0,500}'/;
  const words = `\\b((?<keyword>${KEYWORDS.join("|")})|(?<number>\\d\\w*))\\b`;
  const pattern = new RegExp(`(?<comment>${comment.source})|(?<string>${string.source})|${words}`, "g");
  const kind = ({ groups }) => Object.keys(groups).find((name) => groups[name]);
  return replaced(code, pattern, (match) => element("span", { className: kind(match) }, [match[0]]));
}

// ---- Blocks. A reader takes the lines and where to start. If its kind of block starts there, it returns where that
// ends and a function that makes its node.

const FENCE = /^( *)(`{3,}(?=[^`]*$)|~{3,})\s*(\S*)/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])( *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)([-*+]|\d{1,9}[.)]) +/;
const ALIGNMENT = /^:?-+:?$/;

const isBlank = (line) => !line.trim();
const indentOf = (line) => /^ */.exec(line)[0].length;
const outdented = (line, width) => line.slice(Math.min(width, indentOf(line)));
const cellsOf = (line) => line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/).map((cell) => cell.trim());

function firstFrom(lines, start, test) {
  let at = start;
  while (at < lines.length && !test(lines[at], at)) at++;
  return at;
}

function readCode(lines, start) {
  const [, indent, fence, language] = FENCE.exec(lines[start]) ?? [];
  if (!fence) return null;
  const closing = new RegExp(`^ {0,${indent.length + 3}}${fence}+\\s*$`);
  const end = firstFrom(lines, start + 1, (line) => closing.test(line)); // while it streams, the end of the text
  const code = lines.slice(start + 1, end).map((line) => outdented(line, indent.length)).join("\n");
  const make = () =>
    element("figure", {}, [
      element("figcaption", {}, [element("span", {}, [language]), copyButton(() => code)]),
      element("pre", {}, [element("code", {}, highlighted(code, language))]),
    ]);
  return [end + 1, make];
}

function readHeading(lines, start, depth) {
  const [, hashes, text] = HEADING.exec(lines[start]) ?? [];
  return hashes && [start + 1, () => element(`h${hashes.length}`, {}, inline(text, depth))];
}

function readRule(lines, start) {
  return RULE.test(lines[start]) && [start + 1, () => element("hr")];
}

function readQuote(lines, start, depth) {
  const end = firstFrom(lines, start, (line) => !QUOTE.test(line));
  const inner = lines.slice(start, end).map((line) => line.replace(QUOTE, ""));
  return end > start && [end, () => element("blockquote", {}, nested(inner, depth))];
}

// Models indent loosely, so an item holds every line that is indented by two more than its marker.
function readList(lines, start, depth) {
  const [, indent, first] = ITEM.exec(lines[start]) ?? [];
  if (!first) return null;
  const items = [];
  let end = start;
  for (let item; end < lines.length && (item = ITEM.exec(lines[end])) && item[2].at(-1) === first.at(-1); ) {
    const stop = firstFrom(lines, end + 1, (line) => !isBlank(line) && indentOf(line) < indent.length + 2);
    const width = item[0].length;
    items.push([lines[end].slice(width), ...lines.slice(end + 1, stop).map((line) => outdented(line, width))]);
    end = stop;
  }
  const [tag, properties] = first.length > 1 ? ["ol", { start: parseInt(first) }] : ["ul", {}];
  return [end, () => element(tag, properties, items.map((item) => element("li", {}, nested(item, depth))))];
}

function startsTable(lines, at) {
  const [head, rule = ""] = lines.slice(at, at + 2);
  return head.includes("|") && rule.includes("|") && cellsOf(rule).every((cell) => ALIGNMENT.test(cell));
}

function readTable(lines, start, depth) {
  if (!startsTable(lines, start)) return null;
  const end = firstFrom(lines, start + 2, (line) => !line.includes("|"));
  const sideOf = (rule) => (!rule.endsWith(":") ? "" : rule.startsWith(":") ? "center" : "right");
  const sides = cellsOf(lines[start + 1]).map(sideOf);
  const cell = (tag, text, column) =>
    element(tag, { className: sides[column] ?? "" }, inline(text.replaceAll("\\|", "|"), depth));
  const row = (tag, line) => element("tr", {}, cellsOf(line).map((text, column) => cell(tag, text, column)));
  const rows = () => [row("th", lines[start]), ...lines.slice(start + 2, end).map((line) => row("td", line))];
  return [end, () => element("div", { className: "table" }, [element("table", {}, rows())])];
}

function readParagraph(lines, start, depth) {
  const ends = (line, at) =>
    isBlank(line) || [FENCE, HEADING, RULE, QUOTE, ITEM].some((kind) => kind.test(line)) || startsTable(lines, at);
  const end = firstFrom(lines, start + 1, ends);
  return [end, () => element("p", {}, inline(lines.slice(start, end).join("\n"), depth))];
}

const READERS = [readCode, readHeading, readRule, readQuote, readList, readTable, readParagraph];

function* blocks(lines, depth) {
  for (let at = 0; (at = firstFrom(lines, at, (line) => !isBlank(line))) < lines.length; ) {
    const [end, make] = READERS.reduce((found, read) => found || read(lines, at, depth), null);
    yield { source: lines.slice(at, end).join("\n"), make };
    at = end;
  }
}

function nested(lines, depth) {
  return depth > MAX_DEPTH ? [lines.join("\n")] : [...blocks(lines, depth + 1)].map((block) => block.make());
}

// Shows `text` in `parent`. Blocks that have not changed keep their nodes, and so the reader's selection.
function renderMarkdown(parent, text) {
  let node = parent.firstChild;
  for (const { source, make } of blocks(text.split(/\r?\n/), 0)) {
    if (node?.source === source) {
      node = node.nextSibling;
    } else {
      parent.insertBefore(Object.assign(make(), { source }), node);
    }
  }
  while (node?.nextSibling) node.nextSibling.remove();
  node?.remove();
}
