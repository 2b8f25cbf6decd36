"""The tensors and schemes on offer in the explorer, and the controls that choose them."""
