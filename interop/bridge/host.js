// The official TypeScript clients as hosts, which start `mcp-session connect` and speak stdio to it.
export async function stdioTo(sdk, url) {
  const { StdioClientTransport } = await import(sdk === "2.6" ? "@modelcontextprotocol/client/stdio" : `sdk-${sdk}/client/stdio.js`);
  return new StdioClientTransport({ command: process.env.MCP_SESSION, args: ["connect", url, "--log", "error"] });
}
