"""This folder goes on the PYTHONPATH of children, so it holds nothing but their sitecustomize."""
