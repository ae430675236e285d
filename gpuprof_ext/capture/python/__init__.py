"""What a recording needs from the interpreter and from torch."""
