"""Files and prompts in."""
