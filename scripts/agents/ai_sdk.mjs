// Two turns through Vercel's AI SDK, the first with a tool call: node ai_sdk.mjs PROVIDER URL MODEL
import { readFileSync } from "node:fs";
import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import { createOpenAICompatible } from "@ai-sdk/openai-compatible";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [provider, baseURL, name] = process.argv.slice(2);
const settings = { baseURL, apiKey: "dummy" };
const model = {
  openai: () => createOpenAI(settings)(name),
  compatible: () => createOpenAICompatible({ ...settings, name: "paceline", includeUsage: true })(name),
  anthropic: () => createAnthropic(settings)(name),
}[provider]();

const read_file = tool({
  description: "Reads a file.",
  inputSchema: z.object({ path: z.string() }),
  execute: async ({ path }) => readFileSync(path, "utf8"),
});
const system = "Answer in a few words, and use the tools that you are given. ".repeat(100);
const options = { model, system, tools: { read_file }, stopWhen: stepCountIs(3), maxRetries: 0 };

const messages = [{ role: "user", content: "What does note.txt say?" }];
const first = streamText({ ...options, messages });
const replies = (await first.responseMessages) ?? (await first.response).messages; // ai 7, or 6
messages.push(...replies, { role: "user", content: "Say that again." });
console.log((await generateText({ ...options, messages })).text);
