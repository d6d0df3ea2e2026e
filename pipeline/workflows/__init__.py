"""Work that spans the stages: planning, daily updates, init, compare, tune and the demo."""
