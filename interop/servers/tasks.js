// A server on the TypeScript SDK whose every call becomes one of the SDK's own tasks.
import http from "node:http";
import { setTimeout as sleep } from "node:timers/promises";
import { getRequestListener } from "@hono/node-server";
import { McpServer, createMcpHandler } from "@modelcontextprotocol/server";
import { InMemoryTaskStore, TasksExtension } from "@modelcontextprotocol/server/ext/tasks";

const store = new InMemoryTaskStore();

async function work(task, name) {
  if (name === "fail") return task.fail({ code: -32001, message: "on purpose" });
  await task.status("under way");
  await sleep(200);
  await task.complete({ content: [{ type: "text", text: `done in task ${task.taskId}` }] });
}

const { fetch } = createMcpHandler(() => {
  const tasks = new TasksExtension(store, { defaultPollIntervalMs: 20 });
  const server = new McpServer({ name: "tasks", version: "1" }, { extensions: [tasks] });
  for (const name of ["work", "fail"]) {
    server.registerTool(name, {}, async (context) => {
      const created = await tasks.create(context);
      work(store.handle(created.taskId), name);
      return created;
    });
  }
  return server;
});

const listener = http.createServer(getRequestListener(fetch));
listener.listen(0, "127.0.0.1", () => console.log(`listening on http://127.0.0.1:${listener.address().port}/mcp`));
