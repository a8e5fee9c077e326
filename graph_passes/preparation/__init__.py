"""Before the stages: one spelling, one opset and a known shape for every value."""
