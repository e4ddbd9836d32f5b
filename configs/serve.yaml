# The keys, with their defaults and meanings, start from ServeConfig in rollout/config/generation.py.
api_key: ${oc.env:ROLLOUT_API_KEY,null}
