"""Any number of workers gives what one engine gives, also when one of them is killed."""

import pytest
import ray

from rollout import Engine, RolloutWorkers
from rollout.workers.connection import ray_connection
from tests.models import load_reference
from tests.workers.common import PARAMS, PROMPTS, assert_same, kill_in_step

pytestmark = pytest.mark.thorough


@pytest.fixture(scope="module")
def callers_ray():
    with ray_connection(None, workers=1):
        yield


@pytest.mark.parametrize(
    ("device", "count", "tensor_parallel"),
    [("cpu", 1, 1), ("cpu", 2, 1), ("cpu", 4, 2), pytest.param("cuda", 1, 1, marks=pytest.mark.gpu)],
)
def test_the_same_tokens_as_one_engine(callers_ray, tiny, caplog, device, count, tensor_parallel):
    folder, other_weights = tiny(tokenizer=True), load_reference(tiny(seed=1)).state_dict()
    options = {"device": device, "poison_on_wake": True, "kv_cache_tokens": 4096, "max_batch_size": 32}
    if device == "cuda":
        options |= {"dtype": "float32", "backend": "reference"}
    with (
        Engine(folder, **options) as engine,
        RolloutWorkers(folder, workers=count, tensor_parallel=tensor_parallel, **options) as workers,
    ):
        expected = engine.generate(PROMPTS, PARAMS)
        assert_same(workers.generate(PROMPTS, PARAMS), expected)
        if count == 1:  # its replacement reads the model's files again
            kill_in_step(workers, 25)
            assert_same(workers.generate(PROMPTS, PARAMS), expected)
            caplog.clear()

        for generator in (engine, workers):
            generator.sleep(level=2)
            generator.wake_up(tags=["weights"])
            assert generator.update_weights(iter(other_weights.items())) == 1
            generator.wake_up(tags=["kv_cache"])
        expected, undisturbed = engine.generate(PROMPTS, PARAMS), workers.generate(PROMPTS, PARAMS)
        assert_same(undisturbed, expected)
        assert (workers.weight_checksums() == engine.weight_checksums()) == (tensor_parallel == 1)

        for tensor in other_weights.values():  # the caller's trainer has moved on
            tensor.zero_()
        workers.reset_prefix_cache()
        kill_in_step(workers, 25)  # when some of its groups have ended
        streamed = list(workers.stream(PROMPTS, PARAMS))
        assert caplog.text.count("Restarting, as") == 1
        assert [group for _, group in sorted(streamed, key=lambda pair: pair[0])] == undisturbed
        assert (workers.weight_version, workers.has_requests) == (1, False)
    assert ray.is_initialized()
