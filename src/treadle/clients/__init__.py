"""Ways to get a model's reply onto a trace: by chat API, or by token ids through a renderer."""
