"""A request's model chooses among the adapters."""

import pytest
from commands import command
from loras import save_lora
from servers import BODIES, HELLO, serve_command

import tilewright as tw


def text_of(reply):
    if "choices" in reply:
        return reply["choices"][0].get("message", {}).get("content", reply["choices"][0].get("text"))
    return reply.get("output", [reply])[-1]["content"][0]["text"]


def test_every_protocol_and_the_other_commands(tiny_llama, tmp_path):
    model, folders = tw.load(tiny_llama, device="cpu"), {"m": False}
    for seed, name in enumerate(("a", "team/b")):
        folders[name] = save_lora(tiny_llama, tmp_path / str(seed), seed, lora_alpha=30)
        model.load_adapter(folders[name], name)
    flags = [f"--adapter={name}={folder}" for name, folder in folders.items() if folder]
    with serve_command("--model", tiny_llama, "--device", "cpu", "--name", "m", *flags) as client:
        assert [each["id"] for each in client.ask("/v1/models").json["data"]] == list(folders)
        assert client.ask("/v1/models/team/b").json["id"] == "team/b"
        for path, body in BODIES.items():
            prompt = body.get("prompt", HELLO)
            texts = {x: model.generate(prompt, max_tokens=4, adapter=folders[x] and x).text for x in folders}
            assert len(set(texts.values())) == 3
            for name, text in texts.items():
                reply = client.ask(path, body | {"model": name}).json
                assert (reply["model"], text_of(reply)) == (name, text)
            misspelt = client.ask(path, body | {"model": "aa"})
            assert misspelt.status == 404 and "there are 'm', 'a', 'team/b'" in misspelt.text
    options = "--device", "cpu", "--max-tokens", 4, "--adapter", folders["a"]
    assert command("generate", "Hello", "--model", tiny_llama, *options)[1].strip() == texts["a"].strip()


@pytest.mark.parametrize(
    ("flags", "cause"), [(["x"], "NAME=PATH"), (["a=x", "a=y"], "two models"), (["m=x"], "two models")]
)
def test_bad_flags(flags, cause):
    status, _, errors = command("serve", "--name", "m", *(f"--adapter={flag}" for flag in flags))
    assert status and cause in errors
