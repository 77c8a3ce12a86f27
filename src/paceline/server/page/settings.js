// The settings form, as fields of a chat request. An empty box leaves the server's default.

import { byId, element } from "./dom.js";

const form = byId("settings");
const fields = form.elements;
const numbers = [...form.querySelectorAll("input[type=number]")];
const placeholders = new Map(numbers.map((input) => [input, input.placeholder]));

const objectOf = (properties) => ({
  type: "object",
  properties,
  required: Object.keys(properties),
  additionalProperties: false,
});
const CITY = { type: "string", maxLength: 40 };
const EXAMPLES = {
  schema: objectOf({ city: CITY, is_capital: { type: "boolean" } }),
  tools: [
    {
      type: "function",
      function: {
        name: "get_weather",
        description: "The weather in a city now.",
        parameters: objectOf({ city: CITY }),
      },
    },
  ],
};

let model;

/** Offers only what this server can do. */
export function fitSettings(served) {
  model = served;
  const chosen = fields.model.value;
  fields.model.replaceChildren(
    ...model.names.map((name) => element("option", { value: name, selected: name === chosen }, name)),
  );
  byId("model-choice").hidden = model.names.length === 1;
  byId("reasoning-settings").hidden = !model.reasons;
  byId("probabilities-choice").hidden = model.top_logprobs === null;
  fields.tool_choice.querySelector("[value=auto]").disabled = !model.chooses_tools;
  if (fields.tool_choice.selectedOptions[0].disabled) fields.tool_choice.value = "required";
  for (const [input, usual] of placeholders) {
    input.placeholder = model.sampling_defaults[input.name] ?? usual;
  }
}

/** Throws an error that names the box, if one cannot be read. */
export function chatRequest(history) {
  const system = fields.system.value.trim();
  const request = {
    model: fields.model.value,
    messages: system ? [{ role: "system", content: system }, ...history] : history,
    stream: true,
    stream_options: { include_usage: true },
  };
  for (const input of numbers.filter((one) => !one.closest("details").hidden)) {
    if (!input.validity.valid) {
      throw new Error(`${input.labels[0].textContent.trim()}: ${input.validationMessage}`);
    }
    if (input.value) request[input.name] = input.valueAsNumber;
  }
  if (model.reasons) request.reasoning_effort = fields.reasoning_effort.value || null;
  if (model.top_logprobs !== null && fields.probabilities.checked) {
    Object.assign(request, { logprobs: true, top_logprobs: model.top_logprobs });
  }
  const schema = readJson(fields.schema);
  if (schema !== undefined) {
    request.response_format = { type: "json_schema", json_schema: { name: "reply", schema } };
  }
  const tools = readJson(fields.tools);
  if (tools !== undefined) {
    request.tools = tools;
    request.tool_choice = toolChoice(history);
    request.parallel_tool_calls = fields.parallel_tool_calls.checked;
  }
  return request;
}

/** Once a required call has its result, the model must be free to answer. */
function toolChoice(history) {
  const choice = fields.tool_choice.value;
  if (choice !== "required" || history.at(-1).role !== "tool") return choice;
  return model.chooses_tools ? "auto" : "none";
}

function readJson(box) {
  const text = box.value.trim();
  try {
    return text ? JSON.parse(text) : undefined;
  } catch (error) {
    throw new Error(`The ${box.getAttribute("aria-label")} box does not hold JSON: ${error.message}`);
  }
}

for (const button of form.querySelectorAll("[data-example]")) {
  const name = button.dataset.example;
  button.onclick = () => (fields[name].value = JSON.stringify(EXAMPLES[name], null, 2));
}
form.onsubmit = () => false;
