// A tool loop in the Vercel AI SDK: node vercel.js PROVIDER URL KEY
import { readFileSync } from "node:fs";
import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import { createOpenAICompatible } from "@ai-sdk/openai-compatible";
import { stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [provider, url, apiKey] = process.argv.slice(2);
const settings = { baseURL: `${url}/v1`, apiKey };
const models = {
  responses: createOpenAI(settings),
  chat: createOpenAICompatible({ name: "warmfront", ...settings }),
  messages: createAnthropic(settings),
};
const read = tool({
  description: "Read a file.",
  inputSchema: z.object({ path: z.string() }),
  execute: ({ path }) => ({ text: readFileSync(path, "utf8") }),
});
const result = streamText({
  model: models[provider]("tiny"),
  prompt: readFileSync("task.txt", "utf8"),
  tools: { read },
  stopWhen: stepCountIs(3),
  maxRetries: 0,
});
console.log(await result.text);
