// Markdown, as a tree that says which stretches of the source are shown and in which elements.
//
// A node is {tag, children, ...}, and a leaf is {start, end} in the source. So the text can only
// ever be text, and each stretch still knows its tokens. HTML is not recognised. Unfinished syntax
// is shown as it was written. Time is linear in the text, since nesting is bounded.

const MAX_DEPTH = 12;
const MAX_COLUMNS = 64;
const FENCE = /^( *)(`{3,}(?=[^`]*$)|~{3,}) *(\S*)/;
const HEADING = /^ {0,3}(#{1,6}) +/;
const RULE = /^ {0,3}(?:-[- ]{2,}|\*[* ]{2,}|_[_ ]{2,})$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) {1,4}/;
const COLUMN = /^(:?)-+(:?)$/;

const MARK = /\\[!-/:-@[-`{-~]|`+|\*+|_+|~~|!?\[|\]|<?https?:\/\//g;
const TARGET = /\(((?:[^\s()]|\([^\s()]{0,200}\)){1,2000})(?: "[^"\n]{0,200}")?\)/y;
const ADDRESS = /(?:[^\s<>()`"*]|\([^\s<>()]{0,200}\)){0,2000}(?<![.,;:!?'_~\]])/y;
const WORD = /[\p{L}\p{N}]/u;
const SAFE_SCHEMES = ["http:", "https:", "mailto:"];

/** The blocks from the offset `from` on. Each has the offset of its own first line, as `from`. */
export function parseMarkdown(source, from) {
  const lines = [];
  for (const text of source.slice(from).split("\n")) {
    const end = Math.min(from + text.length + 1, source.length); // past the line break
    lines.push({ text: text.replace(/\r$/, ""), start: from, end });
    from = end;
  }
  if (!lines.at(-1).text) lines.pop();
  return blocksOf(lines, 0);
}

const skip = (line, count) => {
  const text = line.text.slice(count);
  return { text, start: line.start + line.text.length - text.length, end: line.end };
};
const indentOf = ({ text }) => text.match(/^[ \t]*/)[0].length;
const isBlank = ({ text }) => !text.trim();
const isRule = ({ text }) => RULE.test(text) && text.replaceAll(" ", "").length > 2;
const opensBlock = (line) => isRule(line) || [FENCE, HEADING, QUOTE, ITEM].some((form) => form.test(line.text));

/** The index of the first line from `at` on that fails the test. */
function endOfRun(lines, at, test) {
  while (at < lines.length && test(lines[at], at)) at++;
  return at;
}

function blocksOf(lines, depth) {
  const readers = depth < MAX_DEPTH ? [code, heading, rule, quote, list, table, paragraph] : [paragraph];
  const blocks = [];
  for (let at = 0; (at = endOfRun(lines, at, isBlank)) < lines.length; ) {
    for (const read of readers) {
      const [block, next] = read(lines, at, depth) ?? [];
      if (!block) continue;
      blocks.push({ ...block, from: lines[at].start });
      at = next;
      break;
    }
  }
  return blocks;
}

// Each of these readers gives a block and the index of the line after it, or nothing.

function code(lines, at) {
  const [, indent, fence, language] = lines[at].text.match(FENCE) ?? [];
  if (!fence) return;
  const closes = (line) => {
    const text = line.text.trim();
    return text.startsWith(fence) && !text.replaceAll(fence[0], "") && indentOf(line) < indent.length + 4;
  };
  const end = endOfRun(lines, at + 1, (line) => !closes(line));
  const children = lines.slice(at + 1, end).map((line) => {
    const { start } = skip(line, Math.min(indent.length, indentOf(line)));
    return { tag: "span", children: [{ start, end: line.end }] };
  });
  return [{ tag: "pre", language, children }, end + 1];
}

function heading(lines, at) {
  const [marker, level] = lines[at].text.match(HEADING) ?? [];
  if (!marker) return;
  const tag = `h${Math.min(level.length + 2, 6)}`; // below the page's own headings
  return [{ tag, children: inlinesOf([skip(lines[at], marker.length)]) }, at + 1];
}

function rule(lines, at) {
  if (isRule(lines[at])) return [{ tag: "hr", children: [] }, at + 1];
}

function quote(lines, at, depth) {
  const end = endOfRun(lines, at, ({ text }) => QUOTE.test(text));
  if (end === at) return;
  const inner = lines.slice(at, end).map((line) => skip(line, line.text.match(QUOTE)[0].length));
  return [{ tag: "blockquote", children: blocksOf(inner, depth + 1) }, end];
}

/** An item holds the lines that are indented past its marker's start, however little. */
function list(lines, at, depth) {
  const first = lines[at].text.match(ITEM);
  if (!first) return;
  const children = [];
  for (let item; (item = lines[at]?.text.match(ITEM)) && !item[2] === !first[2] && !isRule(lines[at]); ) {
    const [marker, indent, number] = item;
    const isInside = (line) => isBlank(line) || line.text[0] === "\t" || indentOf(line) > indent.length + 1;
    const end = endOfRun(lines, at + 1, isInside);
    const rest = lines.slice(at + 1, end).map((line) => {
      return skip(line, line.text[0] === "\t" ? 1 : Math.min(marker.length, indentOf(line)));
    });
    const inner = blocksOf([skip(lines[at], marker.length), ...rest], depth + 1);
    children.push({ tag: "li", number, children: inner });
    at = end;
  }
  return [{ tag: first[2] ? "ol" : "ul", children }, at];
}

function table(lines, at) {
  const aligns = columnsAt(lines, at);
  if (!aligns) return;
  const end = endOfRun(lines, at + 2, ({ text }) => text.includes("|"));
  const rowOf = (line, tag) => ({
    tag: "tr",
    children: cellsOf(line).map((cell, index) => ({ tag, align: aligns[index], children: inlinesOf([cell]) })),
  });
  const rows = [rowOf(lines[at], "th"), ...lines.slice(at + 2, end).map((line) => rowOf(line, "td"))];
  return [{ tag: "table", children: rows }, end];
}

/** Each column's alignment, if a table's head is at this line. */
function columnsAt(lines, at) {
  if (!lines[at].text.includes("|") || !lines[at + 1]?.text.includes("|")) return;
  const columns = cellsOf(lines[at + 1]).map(({ text }) => text.match(COLUMN));
  if (!columns.length || columns.length > MAX_COLUMNS || !columns.every(Boolean)) return;
  return columns.map(([, left, right]) => (right ? (left ? "center" : "right") : undefined));
}

function cellsOf(line) {
  let start = line.start;
  const cells = line.text.split(/(?<!\\)\|/).map((text) => {
    const cell = { text: text.trim(), start: start + indentOf({ text }) };
    start += text.length + 1;
    return cell;
  });
  return cells.filter(({ text }, index) => text || (index > 0 && index < cells.length - 1));
}

function paragraph(lines, at) {
  const end = endOfRun(lines, at + 1, (line, index) => !isBlank(line) && !opensBlock(line) && !columnsAt(lines, index));
  return [{ tag: "p", children: inlinesOf(lines.slice(at, end)) }, end];
}

function inlinesOf(lines) {
  // The lines keep their offsets: \r stands for what lies between them, such as a quote's markers.
  const base = lines[0].start;
  let text = lines[0].text;
  for (let index = 1; index < lines.length; index++) {
    const [before, line] = [lines[index - 1], lines[index]];
    const ending = "\n".padStart(before.end - before.start - before.text.length, "\r");
    text += ending + "\r".repeat(line.start - before.end) + line.text;
  }
  return new Inlines(text, base).read();
}

/** Every mark is first added as text. Its closing mark then turns what lies between into a node. */
class Inlines {
  #nodes = [];
  #open = []; // {mark, index in #nodes}
  #unclosed = new Set(); // runs of backticks that are known to have no partner
  #text;
  #base;

  constructor(text, base) {
    [this.#text, this.#base] = [text, base];
  }

  read() {
    let at = 0;
    for (let found; (MARK.lastIndex = at), (found = MARK.exec(this.#text)); ) {
      this.#addText(at, found.index);
      const [start, end] = [found.index, found.index + found[0].length];
      at = this.#readMark(found[0], start, end) ?? this.#addText(start, end);
    }
    this.#addText(at, this.#text.length);
    return this.#nodes;
  }

  /** Gives the offset at which to go on, or nothing if the mark is plain text. */
  #readMark(mark, start, end) {
    if (mark[0] === "\\") return "()[]{}\\".includes(mark[1]) ? undefined : this.#addText(start + 1, end); // TeX stays
    if (mark[0] === "`") return this.#readCode(mark, end);
    if (mark.endsWith("[")) return this.#begin("[", start, end);
    if (mark === "]") return this.#readLink(end);
    if (mark.endsWith("/")) return this.#readAddress(start, end);
    return this.#readEmphasis(mark, start, end);
  }

  #leaves(start, end) {
    return Array.from(this.#text.slice(start, end).matchAll(/[^\r]+/g), ({ 0: text, index }) => {
      return { start: this.#base + start + index, end: this.#base + start + index + text.length };
    });
  }

  #addText(start, end) {
    for (const leaf of this.#leaves(start, end)) this.#nodes.push(leaf);
    return end;
  }

  #begin(mark, start, end) {
    if (this.#open.length === MAX_DEPTH) this.#open.shift();
    this.#open.push({ mark, index: this.#nodes.length });
    return this.#addText(start, end);
  }

  /** Marks that were opened inside it stay text. Too deep a node is not made. */
  #wrap(opener, node) {
    const children = this.#nodes.slice(opener.index + 1);
    const depth = 1 + children.reduce((most, child) => Math.max(most, child.depth ?? 0), 0);
    this.#open.length = depth > MAX_DEPTH ? 0 : this.#open.indexOf(opener);
    if (depth > MAX_DEPTH || !children.length) return false;
    this.#nodes.length = opener.index;
    this.#nodes.push({ ...node, depth, children });
    return true;
  }

  #readCode(mark, end) {
    if (this.#unclosed.has(mark)) return;
    const runs = /`+/g;
    runs.lastIndex = end;
    for (let run; (run = runs.exec(this.#text)); ) {
      if (run[0] !== mark) continue;
      this.#nodes.push({ tag: "code", children: this.#leaves(end, run.index) });
      return runs.lastIndex;
    }
    this.#unclosed.add(mark);
  }

  /** An image is a link too: it is never fetched. */
  #readLink(end) {
    const opener = this.#open.findLast(({ mark }) => mark === "[");
    if (!opener) return;
    TARGET.lastIndex = end;
    const href = safeAddress(TARGET.exec(this.#text)?.[1]);
    if (href && this.#wrap(opener, { tag: "a", href })) {
      this.#open = this.#open.filter(({ mark }) => mark !== "["); // links do not nest
      return TARGET.lastIndex;
    }
    this.#open = this.#open.filter((other) => other !== opener);
  }

  #readAddress(start, end) {
    if (this.#open.some(({ mark }) => mark === "[")) return;
    ADDRESS.lastIndex = end;
    end += ADDRESS.exec(this.#text)[0].length;
    const isBracketed = this.#text[start] === "<";
    const href = safeAddress(this.#text.slice(start + isBracketed, end));
    if (!href) return this.#addText(start, end);
    const isClosed = isBracketed && this.#text[end] === ">";
    if (isBracketed && !isClosed) this.#addText(start, start + 1);
    this.#nodes.push({ tag: "a", href, children: this.#leaves(start + isBracketed, end) });
    return end + isClosed;
  }

  /** Inside a word only ** and ~~ count, so that snake_case and 2*3*4 keep their signs. */
  #readEmphasis(mark, start, end) {
    const [before, after] = [this.#text[start - 1] ?? " ", this.#text[end] ?? " "];
    const isStrict = mark.length === 1 || mark[0] === "_";
    if (mark.length > 3) return;
    if (before.trim() && !(isStrict && WORD.test(after))) {
      const opener = this.#open.findLast((one) => one.mark[0] === mark[0] && one.mark.length <= mark.length);
      const tag = opener?.mark === "~~" ? "del" : opener?.mark.length === 1 ? "em" : "strong";
      if (opener && this.#wrap(opener, { tag })) return start + opener.mark.length;
    }
    if (!after.trim() || (isStrict && WORD.test(before))) return;
    if (mark.length === 3) this.#begin(mark[0], start++, start);
    return this.#begin(mark.slice(0, 2), start, end);
  }
}

function safeAddress(text) {
  if (!text || !URL.canParse(text)) return;
  const { protocol, href } = new URL(text);
  return SAFE_SCHEMES.includes(protocol) ? href : undefined;
}
