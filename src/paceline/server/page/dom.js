// Making elements and controls. Strings become text nodes, and never markup.

const DOUBLE_TAP_MS = 400;
const NOTICE_MS = 1500;

export const byId = (id) => document.getElementById(id);
export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function svgElement(tag, attributes = {}, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

/** Shows the message, or hides the element if there is none. */
export function say(target, message) {
  target.textContent = message ?? "";
  target.hidden = !message;
}

export function onSubmit(form, action) {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    action();
  });
}

/** Enter acts, and Shift+Enter adds a line. */
export function onEnter(box, action) {
  box.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    action();
  });
}

export function copyButton(name, getText) {
  const button = element("button", { type: "button", className: "quiet", title: name, ariaLabel: name }, "Copy");
  button.onclick = async () => {
    button.textContent = await copy(getText()).then(() => "Copied", () => "Not copied");
    setTimeout(() => (button.textContent = "Copy"), NOTICE_MS);
  };
  return button;
}

/** Over plain HTTP from another machine, a page has only the older way. */
async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  document.oncopy = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  const isCopied = document.execCommand("copy");
  document.oncopy = null;
  if (!isCopied) throw new Error("The browser refused.");
}

/** A button that starts a request, and one that takes its place to stop it. */
export class RunButtons {
  #controller = null;
  #go;
  #stop;

  constructor(go, stop) {
    [this.#go, this.#stop] = [go, stop];
    let lastClick = -Infinity;
    // The second half of a double click lands on the other button. Keys have a `detail` of 0.
    go.onclick = stop.onclick = ({ currentTarget, detail, timeStamp }) => {
      if (detail > 1 || (detail && timeStamp - lastClick < DOUBLE_TAP_MS)) return false;
      lastClick = timeStamp;
      if (currentTarget === stop) this.abort();
    };
  }

  get isRunning() {
    return this.#controller !== null;
  }

  /** Gives the signal for the request. */
  start() {
    this.#show(new AbortController());
    return this.#controller.signal;
  }

  abort() {
    this.#controller?.abort();
  }

  end() {
    this.#show(null);
  }

  #show(controller) {
    const [shown, hidden] = controller ? [this.#stop, this.#go] : [this.#go, this.#stop];
    const hadFocus = document.activeElement === hidden;
    this.#controller = controller;
    [shown.hidden, hidden.hidden] = [false, true];
    if (hadFocus) shown.focus();
  }
}
