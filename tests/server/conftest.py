import checkpoints
import pytest
from servers import Puppet, serving

import tilewright as tw

TEMPLATE = (
    "{{ bos_token }}{% for tool in tools or () %}[{{ tool.function.name }}]{% endfor %}"
    "{% for message in messages %}<turn>{{ message.role }}:"
    "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}{{ message.content }}"
    "{% for call in message.tool_calls or () %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}<turn>assistant:"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)


@pytest.fixture(scope="package")
def checkpoint(tmp_path_factory):
    """Its template has reasoning, and tools in Hermes' format."""
    folder = checkpoints.save_tokenizer(checkpoints.save_model(tmp_path_factory.mktemp("served")))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="package")
def alone(checkpoint):
    """The same model, outside any server."""
    return tw.load(checkpoint, device="cpu")


@pytest.fixture(scope="module")
def model(checkpoint):
    return tw.load(checkpoint, device="cpu")


@pytest.fixture(scope="module")
def server(model):
    with serving(model, max_queue=40) as client:
        yield client


@pytest.fixture
def puppet(model, server, monkeypatch):
    puppet = Puppet(model, monkeypatch)
    yield puppet
    puppet.release()
