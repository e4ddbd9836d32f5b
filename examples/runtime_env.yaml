# For `ray job submit --runtime-env`, run from the folder that holds your reward and data files.
working_dir: .
excludes: [outputs, .venv, "*.safetensors"]
env_vars:
  PYTHONUNBUFFERED: "1"  # so that the job's log keeps up with the run
  # HF_HOME: /shared/huggingface  # download a model once, and not on every node
# What your reward imports, if the nodes lack it:
# pip: [rouge-score]
