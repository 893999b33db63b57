"""Turns build_matrix.yaml into a release: a folder of wheels, indexes and a manifest."""
