"""Starting the build's Python, and watching a server while it runs."""
