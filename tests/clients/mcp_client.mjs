// The stock TypeScript MCP clients: old|new URL TOOL JSON_ARGUMENTS. It prints what mcp_client.py prints.

// From the end, since `node --eval` puts no file's name before them.
const [generation, url, name, json] = process.argv.slice(-4);
const { Client, StreamableHTTPClientTransport } = generation === "new"
    ? await import("@modelcontextprotocol/client")
    : {
        ...await import("@modelcontextprotocol/sdk/client/index.js"),
        ...await import("@modelcontextprotocol/sdk/client/streamableHttp.js"),
    };

const options = generation === "new" ? { versionNegotiation: { mode: "auto" } } : {};
const client = new Client({ name: "stock", version: "1.0.0" }, options);
const transport = new StreamableHTTPClientTransport(new URL(url));
await client.connect(transport);

const offers = client.getServerCapabilities();
const seen = {
    revision: transport.protocolVersion,
    tools: (await client.listTools()).tools.map(each => each.name),
    resources: offers.resources ? (await client.listResources()).resources.map(each => each.uri) : [],
    prompts: offers.prompts ? (await client.listPrompts()).prompts.map(each => each.name) : [],
};
try {
    seen.result = await client.callTool({ name, arguments: JSON.parse(json) });
} catch ({ code, message, data }) {
    seen.error = { code, message, data };
}
console.log(JSON.stringify(seen));
await client.close();
