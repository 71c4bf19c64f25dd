"""The endpoint through which an agent program reaches its model and its tools."""
