# @package _global_
# Or math, exact, format, environment, reasoning_gym, classifier, judge, FILE.py:FUNCTION, or a list of these.
reward: auto  # gsm8k, or none with algorithm=sft; null for distillation alone
reward_weights: null  # one for each reward; null gives each 1
reward_options: {}  # keyword arguments of your own rewards: KEY for all that take it, NAME.KEY for one

scoring:
  workers: null  # processes; null: one for each of Ray's CPUs, at most 8
  async_calls: 32  # of an async function, at once in each process
  timeout_s: 60  # for one call
  on_failure: lowest  # 0, or its group's lowest if less; or skip the sample; or stop the run; or a number
  max_failed_fraction: 0.5  # of a batch, not counting failures that a reply is shown to cause; more ends the run
  completions: auto  # how a TRL or ms-swift function gets them: auto, text or messages
  format_pattern: '<think>.*</think>\s*<answer>.*</answer>'  # of the format reward

# A transformers sequence classifier, for reward=classifier.
classifier:
  path: null  # a folder, or the hub's NAME or NAME@REVISION
  dtype: auto  # as model.dtype
  input: auto  # chat, pair (prompt and reply) or reply; auto: chat if it has a chat template, else pair
  label: null  # a name or an index; needed if it has several
  output: auto  # logit or probability; auto: the probability of one class among several, else the logit
  max_model_len: null  # null: the model's own limit
  overlong: fail  # the sample is not scored; or cut_start, or cut_end
  batch_tokens: 8192  # in one forward pass, with padding

# A chat model on our engine, for reward=judge.
judge:
  path: null  # a folder, or the hub's NAME or NAME@REVISION
  dtype: auto  # as model.dtype
  template: null  # Jinja, over prompt, reply, thinking, messages, answer and row; null asks for 0 to 10
  score_pattern: '(?i)\bscore\**:[\s*]*(-?\d+(?:\.\d+)?)'  # its last match counts
  scale: [0, 10]  # the worst score and the best, which become rewards of 0 and 1
  choices: []  # words in place of a scale, from worst to best
  max_tokens: 512
  temperature: 0.0
  thinking: null  # its chat template's enable_thinking
  max_model_len: null  # null: the model's context
  tensor_parallel: 1
