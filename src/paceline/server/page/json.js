// JSON that a user typed goes to the server as it was typed. A trip through JavaScript's values
// would round long integers, and move keys such as "2" to the front.

const TOKEN = /"(?:[^"\\]|\\.)*"|[{}[\],:]/g;

export class Typed {
  /** Throws if the text is not JSON. `value` is only for looking at. */
  constructor(text) {
    this.text = text;
    this.value = JSON.parse(text);
  }

  /** An object's members by name, or an array's by index. */
  members() {
    const members = new Map();
    let [depth, from, name] = [0, 0, undefined];
    for (const { 0: token, index } of this.text.matchAll(TOKEN)) {
      const part = () => this.text.slice(from, index).trim();
      if (depth === 1 && token === ":") name = JSON.parse(part());
      if (depth === 1 && ",]}".includes(token) && part()) members.set(name ?? members.size, new Typed(part()));
      if ("{[".includes(token)) depth++;
      if (depth === 1 && "{[,:".includes(token)) from = index + 1;
      if ("}]".includes(token)) depth--;
    }
    return members;
  }
}

export function writeJson(value) {
  if (value instanceof Typed) return value.text;
  if (Array.isArray(value)) return `[${value.map(writeJson)}]`;
  if (!isObject(value)) return JSON.stringify(value);
  const given = Object.entries(value).filter(([, member]) => member !== undefined);
  return `{${given.map(([name, member]) => `${JSON.stringify(name)}:${writeJson(member)}`)}}`;
}

export const isObject = (value) => typeof value === "object" && value !== null && !Array.isArray(value);
