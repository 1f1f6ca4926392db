"""Listeners, connections and Varlink.

No connection has a task. Its whole state is plain data, and a method is a function that does what it
can now and says what to wait for. So a generation can stop between any two tries at no cost, and another
can make the next one.
"""
