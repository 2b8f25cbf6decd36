"""The style, the plot and the frame that all topics use."""
