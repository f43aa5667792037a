import module from "./build/worker_bg.wasm";
import { fetch, initSync } from "./build/worker.js";

initSync({ module });

export { McpSession } from "./build/worker.js";
export default { fetch };
