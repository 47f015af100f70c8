"""The integrations with Hugging Face Trainer, Lightning and Accelerate."""
