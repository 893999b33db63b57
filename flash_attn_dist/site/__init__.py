"""A site: static files that offer every release under one index. docs/hosting.md has the layout."""
