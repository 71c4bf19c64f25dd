"""The built-in engine and its HTTP server."""
