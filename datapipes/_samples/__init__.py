"""What is done to samples of any shape: walking, copying, collating and pinning."""
