"""`load`, which reads tensors from files, and `check_checkpoint`, which judges their saved scales."""
