"""The published checkpoints that the tests read. Run as a program, it downloads them, so that no test has to wait."""

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"

if __name__ == "__main__":
    from huggingface_hub import snapshot_download

    for name in (SMOLLM, GRANITE):
        snapshot_download(name, allow_patterns=["*.safetensors", "*.json"], ignore_patterns="*/*")
