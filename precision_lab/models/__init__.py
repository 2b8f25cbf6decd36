"""What every tool needs of a user's model: its products, a recipe applied to them, and the effect."""
