"""Commands that span several stages: init, compare, tune and demo."""
