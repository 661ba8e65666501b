"""An MCP server with the tools of the reference filesystem server, over the agent tools."""
