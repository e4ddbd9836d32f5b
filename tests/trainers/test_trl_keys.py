from trl import GRPOConfig

from rollout.config.foreign_keys import foreign_answer


def test_every_key_that_grpo_adds_to_a_trainer_is_answered():
    keys = GRPOConfig.__annotations__.keys() - {"reward_weights"}
    assert len(keys) > 50
    assert sorted(key for key in keys if not foreign_answer(key).startswith("From TRL")) == []
