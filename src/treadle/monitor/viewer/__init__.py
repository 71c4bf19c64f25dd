"""The run viewer: a local web page that leads from a curve down to one token."""
