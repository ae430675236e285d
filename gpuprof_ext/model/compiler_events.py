"""What torch.compile did in the window: events of Kind.OTHER with these names, whose stacks give the line."""

GRAPH_BREAK = "torch.compile: graph break"  # an instant, each time that the break is passed
RECOMPILE = "torch.compile: recompile"
REASON = "Reason"  # the key of dynamo's own words in their args
