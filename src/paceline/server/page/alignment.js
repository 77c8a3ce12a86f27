// Finds the tokens that wrote a piece of a reply.
//
// A stream has the two apart. Its tokens include markup, such as </think>, that its text leaves
// out; its text may come a few tokens late; and one character may take several tokens.

export class Alignment {
  #decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  #raw = ""; // the tokens' text, from where the last piece ended
  #runs = []; // {length, tokens}, which together cover #raw
  #partial = []; // tokens that have not yet made a character
  #lastPart;

  /** Takes the entries of a chunk's `logprobs.content`. */
  addTokens(entries) {
    for (const entry of entries) {
      const text = this.#decoder.decode(Uint8Array.from(entry.bytes), { stream: true });
      this.#partial.push(entry);
      if (!text) continue;
      this.#raw += text;
      this.#runs.push({ length: text.length, tokens: this.#partial.splice(0) });
    }
  }

  /** Cuts the next text of a part into [{text, tokens}]. Text that no token wrote has none. */
  split(text, part) {
    const goesOn = part === this.#lastPart;
    this.#lastPart = part;
    for (const written of [text, text.trimEnd()]) {
      const start = written ? this.#find(written, goesOn) : -1;
      if (start < 0) continue;
      this.#take(start);
      const added = text.slice(written.length); // the server respaces a call's JSON
      return [...this.#take(written.length), ...(added ? [{ text: added, tokens: [] }] : [])];
    }
    return [{ text, tokens: [] }];
  }

  /** A part goes on where it left off. A new one follows markup, which could hold its text too. */
  #find(text, goesOn) {
    if (!goesOn && this.#raw.endsWith(text)) return this.#raw.length - text.length;
    return this.#raw.indexOf(text);
  }

  #take(count) {
    const pieces = [];
    while (count > 0) {
      const [run] = this.#runs;
      const length = Math.min(count, run.length);
      pieces.push({ text: this.#raw.slice(0, length), tokens: run.tokens });
      this.#raw = this.#raw.slice(length);
      count -= length;
      run.length -= length;
      if (run.length === 0) this.#runs.shift();
    }
    return pieces;
  }
}
