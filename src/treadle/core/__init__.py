"""The records that every other part reads: messages, tasks, traces, episodes, samples, configs."""
