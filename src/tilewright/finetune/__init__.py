"""`tilewright finetune`: trains a LoRA on the models of `llm`, with torch's autograd. Start at `run.py`."""
