"""Listeners, connections and Varlink.

No connection has a task. Its whole state is plain data, and a method is a function that takes one
step and says what to wait for. So a generation can stop between any two steps at no cost, and another
can take the next one.
"""
