"""An unpatched vLLM server, behind the interface of the built-in engine."""
