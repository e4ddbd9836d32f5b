defaults:
  - shared/model_and_engine
  - _self_

workers: 1  # more than one run over Ray
tensor_parallel: 1  # how many workers share one copy of the model
host: 127.0.0.1  # any address that is not loopback needs api_key
port: 8000  # 0 takes a free one
api_key: ${oc.env:ROLLOUT_API_KEY,null}
model_name: null  # what requests call the model; null: model.path
max_body_mib: 8
max_queued_samples: 4096  # running or waiting; more get a 429
max_logprobs: 500000  # in one answer, counting those of echoed prompts and of alternatives
client_timeout_seconds: 30  # a client that sends or reads nothing for this long is dropped
max_connections: 8192  # past it, the one that has been idle longest is dropped; if none is idle, a 503

sampling:  # the defaults of requests
  max_tokens: null  # null: 16 for a completion, and the rest of the context for a chat
