"""An environment behind a socket: wire format, server, worker pool and client."""
