"""A product that is decided once for its recipe, shapes and device, and is then only replayed."""
