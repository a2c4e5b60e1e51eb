"""Examples. Run each from the repository root, as in `python -m examples.wan_block`."""
