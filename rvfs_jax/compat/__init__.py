"""Old formats, brought up to date, so that nothing else has to know them."""
