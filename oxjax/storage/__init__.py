"""What a run stores, on disk and on the Hugging Face Hub."""
