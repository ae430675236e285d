"""What a trace would be if something in it were different.

A `Graph` holds what waited for what in one process, and a `Plan` its times, which remedies change. The
`Simulator` joins the processes at their collectives, and runs their plans to an `Outcome`.
"""
