from pathlib import Path

import verl
import yaml

from rollout.config import TrainConfig
from rollout.config.foreign_keys import foreign_answer
from rollout.config.keys import flattened, key_types


def test_every_key_of_verls_fsdp_trainer_is_answered():
    file = Path(verl.__file__).parent / "trainer/config/_generated_ppo_trainer.yaml"
    keys = {key for key, _ in flattened(yaml.safe_load(file.read_text())) if "_target_" not in key}
    shared = keys & key_types(TrainConfig).keys()
    assert shared == {"data.shuffle", "data.prompt_key", "algorithm.gamma"}
    assert sorted(key for key in keys - shared if not foreign_answer(key).startswith("From veRL")) == []
