"""The chat template options that a row or a client may not set."""

# They steer the rendering itself, and the first would run a template of the sender's own.
RENDERING_OPTIONS = frozenset({"chat_template", "tools", "add_generation_prompt", "continue_final_message"})
