"""What every layer uses: errors, display, saving, progress and memory."""
