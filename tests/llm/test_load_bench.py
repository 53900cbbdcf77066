import pytest

from tilewright.bench import Limits, loading
from tilewright.bench.results import OURS
from tilewright.runtime.registry import get_device

SIZES = {"num_hidden_layers": 1, "hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
SIZES |= {"intermediate_size": 256, "moe_intermediate_size": 256, "num_experts": 8, "vocab_size": 64}


@pytest.mark.parametrize("job", loading.JOBS, ids=lambda job: job.name)
def test_a_small_file_loads_in_another_process(job):
    config = {key: SIZES.get(key, value) for key, value in job.model.config.items()}
    small = job._replace(model=job.model._replace(config=config), reply_tokens=2)
    result = loading.measure(small, get_device("cpu"), None, Limits(1e9, None))
    assert result.timings[OURS].problem is None and result.timings[OURS].seconds > 0
