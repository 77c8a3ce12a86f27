// The settings form, as fields of a chat request. An empty box leaves the server's default.

import { byId, element } from "./dom.js";
import { isObject, Typed } from "./json.js";
import { served as model } from "./served.js";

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

// Where the APIs' requests keep a schema, and the keywords by which one is known.
const WRAPPERS = ["response_format", "text", "format", "json_schema", "schema", "function", "parameters", "input_schema"];
const KEYWORD = /^(type|enum|const|not|if|required|format|pattern|contains|multipleOf|propertyNames|\$ref|(any|one|all)Of|(min|max|exclusiveM|dependent)\w+|\w*[pP]roperties|\w*[iI]tems)$/;

const labelOf = (input) => input.ariaLabel ?? input.labels[0].firstChild.textContent.trim();
const named = [...numbers, fields.tools, fields.tool_choice, fields.reasoning_effort];
export const WORDING = {
  labels: {
    ...Object.fromEntries(named.map((input) => [input.name, labelOf(input)])),
    response_format: labelOf(fields.schema),
    parallel_tool_calls: "Several calls in a reply",
  },
  shorten: "Send less, or start a new chat.",
};

/** Offers only what this server can do. */
export function fitSettings() {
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
  if (model.why_no_images && history.some(({ content }) => Array.isArray(content))) {
    throw new Error(`${model.why_no_images} Choose another model, or go on without images in a new chat.`);
  }
  const system = fields.system.value.trim();
  const request = {
    model: fields.model.value,
    messages: system ? [{ role: "system", content: system }, ...history] : history,
    stream: true,
    stream_options: { include_usage: true },
  };
  for (const input of numbers.filter((one) => !one.closest("details").hidden)) {
    if (!input.validity.valid) {
      throw new Error(`“${labelOf(input)}”: ${input.validationMessage}`);
    }
    if (input.value) request[input.name] = input.valueAsNumber;
  }
  if (model.reasons) request.reasoning_effort = fields.reasoning_effort.value || null;
  if (model.top_logprobs !== null && fields.probabilities.checked) {
    Object.assign(request, { logprobs: true, top_logprobs: model.top_logprobs });
  }
  const schema = readJson(fields.schema);
  if (schema !== undefined) {
    request.response_format = { type: "json_schema", json_schema: { name: "reply", schema: schemaIn(schema) } };
  }
  const tools = readJson(fields.tools);
  if (tools !== undefined) {
    request.tools = toolsIn(tools);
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
    return text ? new Typed(text) : undefined;
  } catch (error) {
    throw new Error(`The ${labelOf(box)} box does not hold JSON: ${error.message}`);
  }
}

/** As a schema, a wrapper or a sample of a reply would allow anything, and so be lost in silence. */
function schemaIn(typed) {
  const { value } = typed;
  if (isObject(value)) {
    if (value.type === "json_object") return { type: "object" };
    const isOwn = (name) => (name === "type" ? !["json_schema", "function"].includes(value.type) : KEYWORD.test(name));
    const wrapper = WRAPPERS.find((name) => isObject(value[name]));
    const names = Object.keys(value);
    if (!names.length || names.some((name) => name !== wrapper && isOwn(name))) return typed;
    if (wrapper) return schemaIn(typed.members().get(wrapper));
  }
  throw new Error('The JSON schema box holds no schema. One has a keyword such as "type" or "properties".');
}

/** Takes one tool or a list, in the form of chat completions, of responses or of Anthropic. */
function toolsIn(typed) {
  if (Array.isArray(typed.value?.tools)) return toolsIn(typed.members().get("tools"));
  return (Array.isArray(typed.value) ? [...typed.members().values()] : [typed]).map((tool) => {
    if (!isObject(tool.value)) throw new Error("The Tools box must hold a tool, or a list of tools.");
    if ((tool.value.type ?? "function") !== "function") return tool;
    const described = isObject(tool.value.function) ? tool.members().get("function") : tool;
    const { type, input_schema: schema, ...rest } = Object.fromEntries(described.members());
    return { type: "function", function: { parameters: schema, ...rest } };
  });
}

/** The example and the user's own text change places, so neither is ever lost. */
for (const button of form.querySelectorAll("[data-example]")) {
  const box = fields[button.dataset.example];
  const example = JSON.stringify(EXAMPLES[box.name], null, 2);
  let other = example;
  button.onclick = () => {
    [box.value, other] = [other, box.value.trim() ? box.value : example];
    button.textContent = other === example ? "Use an example" : "Bring back my text";
  };
}
form.onsubmit = () => false;
