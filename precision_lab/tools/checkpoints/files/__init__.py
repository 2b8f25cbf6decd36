"""The tensors in files, as they are stored. Nothing in a file is run."""
