# @package _global_
# How a data file's rows become prompts.
data:
  prompt_key: null  # the column of the prompts, if it is not one that we look for; a.b is nested
  answer_key: null
  ignore_columns: []  # such as [system, tools]: columns that are not for the model; rewards still get them
  last_reply: auto  # a prompt's last message, if it is the assistant's: reference takes it off, continue goes on from it
  max_prompt_tokens: null  # null: whatever the context leaves after sampling.max_tokens
  overlong: error  # or drop: leave longer prompts out, and say how many
  system_prompt: null  # for rows without one of their own
  chat_template_options: {}  # for example {enable_thinking: false}
