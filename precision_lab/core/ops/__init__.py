"""The instrumented ops. Each returns values and measurements."""
