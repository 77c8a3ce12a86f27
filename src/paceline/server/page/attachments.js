// The images that wait to be sent with the next message.

import { byId, element } from "./dom.js";

const tray = byId("attachments");

export const imageOf = ({ name, url }) => element("img", { src: url, alt: name, title: name });

let waiting = []; // {name, url}
let reading = Promise.resolve();

/** They keep their order. Rejects with the first file that cannot be read, and keeps the others. */
export async function attach(files) {
  const results = Promise.allSettled(files.map(read));
  reading = reading.then(async () => show([...waiting, ...(await results).flatMap(({ value }) => value ?? [])]));
  const failure = (await results).find(({ reason }) => reason);
  if (failure) throw failure.reason;
}

/** Empties the tray, once the files that were given have been read. */
export async function takeImages() {
  await reading;
  const taken = waiting;
  show([]);
  return taken;
}

export const putBack = (images) => show([...images, ...waiting]);
export const hasImages = () => waiting.length > 0;

function read(file) {
  return new Promise((resolve, reject) => {
    if (!file.type.startsWith("image/")) return reject(new Error(`${file.name} is not an image.`));
    const reader = new FileReader();
    reader.onload = () => resolve({ name: file.name, url: reader.result });
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
}

function show(images) {
  waiting = images;
  tray.replaceChildren(
    ...images.map((image) => {
      const remove = element("button", { type: "button", ariaLabel: `Remove ${image.name}` }, "×");
      remove.onclick = () => {
        show(waiting.filter((other) => other !== image));
        byId("message").focus();
      };
      return element("li", {}, imageOf(image), remove);
    }),
  );
}
