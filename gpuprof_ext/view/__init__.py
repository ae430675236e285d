"""The widget, the static picture and plain text."""
