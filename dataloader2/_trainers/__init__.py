"""What `dataloader2.accelerate`, `dataloader2.transformers` and `dataloader2.lightning` are made of."""
