"""What users write (tasksets, envs, tools, judges) and what runs it."""
