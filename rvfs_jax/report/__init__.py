"""Stored runs as plots and as a page. Importing its modules imports matplotlib."""
